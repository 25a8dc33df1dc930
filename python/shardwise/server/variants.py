"""Fields that take several forms: objects told apart by `type`, and content that is text or a list of parts."""

from collections.abc import Mapping
from typing import Annotated, Any, Protocol, get_args

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter

from shardwise.server import limits
from shardwise.server.errors import quoted
from shardwise.server.images import Content, Image, joined
from shardwise.server.schema import FieldError, Object

MESSAGE_LIST = Field(max_length=limits.MAX_MESSAGES, fail_fast=True)
TOOL_LIST = Field(max_length=limits.MAX_TOOLS, fail_fast=True)
ImageAtUrl = Annotated[Image, PlainValidator(Image.at)]


def by_type(*kinds: type[Object], advice: str = "", advice_for: Mapping[str, str] | None = None) -> PlainValidator:
    """Picks the kind whose `type` is the given one, or without one the kind whose `type` has a default.

    pydantic's own unions would put the names of their members into the path of an error.
    """
    named = {name: kind for kind in kinds for name in get_args(kind.model_fields["type"].annotation)}
    default = next((kind for kind in kinds if not kind.model_fields["type"].is_required()), None)
    usual_advice = f"{advice}give {' or '.join(map(quoted, named))}"

    def validate(given: Any) -> Object:
        if not isinstance(given, dict):
            raise ValueError("give an object")
        name = given.get("type")
        if kind := default if name is None else named.get(name) if isinstance(name, str) else None:
            return kind.model_validate(given)
        if not isinstance(name, str):
            raise FieldError("type", f"is {'missing' if name is None else quoted(name)}; {usual_advice}")
        fix = (advice_for or {}).get(name, usual_advice)
        raise FieldError(
            "type", f"is {quoted(name)}, which shardwise does not support here; {fix}", "unsupported_value"
        )

    return PlainValidator(validate)


def _wrap_mode(choice: Any) -> Any:
    if not isinstance(choice, dict) and choice not in ("none", "auto", "required"):
        raise ValueError('give "none", "auto", "required" or an object')
    return choice if isinstance(choice, dict) else {"type": choice}


MODE_AS_OBJECT = BeforeValidator(_wrap_mode)  # For OpenAI's `tool_choice`, which may be a string.


def listed_content(content: Any, parts: str) -> list[Any]:
    """A message's content, with plain text as its one part. `parts` is the protocol's word for them."""
    if not isinstance(content, str | list):
        raise ValueError(f"give text, or a list of {parts}")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _TextPart(Protocol):
    @property
    def text(self) -> str: ...


class _Part(Protocol):
    @property
    def value(self) -> str | Image: ...


def joined_content(parts: Any, *, keeps_empty: bool = False) -> PlainValidator:
    """Makes a `Content` of a list of the type `parts`, so that the parser's process hands back few objects."""
    adapter: TypeAdapter[list[_Part]] = TypeAdapter(parts)

    def join(content: Any) -> Content:
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError("give text, or a list of text parts and images")
        return joined(part.value for part in adapter.validate_python(content, strict=True) if part.value or keeps_empty)

    return PlainValidator(join)


def joined_text(parts: Any) -> BeforeValidator:
    """Makes one string of a list of the type `parts`, with newlines between its texts as in a chat completion."""
    adapter: TypeAdapter[list[_TextPart]] = TypeAdapter(parts)

    def join(content: Any) -> str:
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError("give text, or a list of text parts")
        return "\n".join(part.text for part in adapter.validate_python(content, strict=True) if part.text)

    return BeforeValidator(join)
