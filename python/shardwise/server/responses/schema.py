"""The body of a request for a response."""

import contextlib
from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from pydantic import Field, field_validator, model_validator

from shardwise.server import limits
from shardwise.server.images import Content, Image, images_in
from shardwise.server.schema import (
    Body,
    Count,
    FieldError,
    JsonObject,
    Object,
    Probability,
    TopCount,
)
from shardwise.server.variants import (
    MESSAGE_LIST,
    MODE_AS_OBJECT,
    TOOL_LIST,
    ImageAtUrl,
    by_type,
    joined_content,
    joined_text,
)
from shardwise.text.conventions import Effort

_LOGPROBS = "message.output_text.logprobs"
_STATEFUL = {
    "previous_response_id": "send the whole conversation in input, with the output items of earlier responses",
    "conversation": "send the whole conversation in input",
    "prompt": "send the prompt's text in instructions or input",
    "background": "leave it out, and wait for the response or stream it",
}
_DIRECT_CALLS = {"async": (False,), "caller": ({"type": "direct"},)}


class TextPart(Object):
    IGNORED = frozenset({"annotations", "cache_control", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "text"]
    text: str

    @property
    def value(self) -> str:
        return self.text


class ImagePart(Object):
    IGNORED = frozenset({"cache_control", "prompt_cache_breakpoint"})
    LACKING: ClassVar = {"file_id": ()}

    type: Literal["input_image"]
    image_url: ImageAtUrl
    detail: Literal["auto", "low", "high", "original"] = "auto"  # The model's image processor chooses the size.

    @property
    def value(self) -> Image:
        return self.image_url


class ReasoningPart(Object):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


_Parts = Annotated[list[Annotated[TextPart | ImagePart, by_type(TextPart, ImagePart)]], MESSAGE_LIST]
_Content = Annotated[Content, joined_content(_Parts)]
_ReasoningText = Annotated[str, joined_text(Annotated[list[ReasoningPart], MESSAGE_LIST])]


class Message(Object):
    IGNORED = frozenset({"id", "phase", "status"})

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        if images_in(self.content) and self.role != "user":
            raise FieldError("content", 'holds an image; move it to the role "user"')
        return self


class FunctionCall(Object):
    IGNORED = frozenset({"id", "parsed_arguments", "status"})  # OpenAI's client adds the second to our item.
    LACKING: ClassVar = _DIRECT_CALLS

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    @field_validator("arguments")
    @classmethod
    def _check_json(cls, arguments: str) -> str:
        """The template's own complaint would name a field of a chat completion."""
        with contextlib.suppress(ValueError):
            if isinstance(pydantic_core.from_json(arguments.strip() or "{}"), dict):
                return arguments
        raise ValueError("give a JSON object as text")


class FunctionCallOutput(Object):
    IGNORED = frozenset({"id", "name", "namespace", "status"})  # The call has the name.
    LACKING: ClassVar = _DIRECT_CALLS

    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class ReasoningItem(Object):
    IGNORED = frozenset({"encrypted_content", "id", "status"})  # Only another server's model could read the first.

    type: Literal["reasoning"]
    content: _ReasoningText = ""
    summary: _ReasoningText = ""


Item = Message | FunctionCall | FunctionCallOutput | ReasoningItem
_ITEM = by_type(
    Message,
    FunctionCall,
    FunctionCallOutput,
    ReasoningItem,
    advice_for={"item_reference": "nothing is stored, so send the item itself (in most clients, set store to false)"},
)


class FunctionTool(Object):
    IGNORED = frozenset({"output_schema"})  # Chat templates have no place for it.
    LACKING: ClassVar = {"allowed_callers": (["direct"],), "async": (False,), "defer_loading": (False,)}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


_ONLY_FUNCTIONS = "it runs no tool itself and calls only functions, so leave this tool out, or "


class Namespace(Object):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Annotated[list[Annotated[FunctionTool, by_type(FunctionTool, advice=_ONLY_FUNCTIONS)]], TOOL_LIST]


_Tool = Annotated[FunctionTool | Namespace, by_type(FunctionTool, Namespace, advice=_ONLY_FUNCTIONS)]


class NamedChoice(Object):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[NamedChoice, by_type(NamedChoice)]], TOOL_LIST]


class Mode(Object):
    """A `tool_choice` that was given as a string."""

    type: Literal["auto", "none", "required"]


_Choice = Annotated[Mode | NamedChoice | AllowedTools, by_type(Mode, NamedChoice, AllowedTools), MODE_AS_OBJECT]


class PlainFormat(Object):
    type: Literal["text", "json_object"]


class SchemaFormat(Object):
    """Every schema is enforced, and the model sees none. The other fields only come back in the response."""

    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")  # pydantic's models have a method of that name.
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class TextOptions(Object):
    LACKING: ClassVar = {"verbosity": ("medium",)}

    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat, SchemaFormat)] = PlainFormat(type="text")


class ReasoningOptions(Object):
    IGNORED = frozenset({"generate_summary", "summary"})  # The reasoning comes whole.
    LACKING: ClassVar = {"context": ("auto",), "experimental": ({},), "mode": ("standard",)}

    effort: Effort | None = None


class CacheOptions(Object):
    IGNORED = frozenset({"comparison_response_id", "mode", "ttl"})
    LACKING: ClassVar = {"prewarm": (False,)}


class ResponsesBody(Body):
    IGNORED = frozenset(
        {
            "access_programs",
            "client_metadata",  # Codex's.
            "image",
            "max_tool_calls",  # It limits only hosted tools.
            "prompt_cache_retention",
            "service_tier",
            "storage_routing",
            "store",
            "stream_options",
        }
    )
    LACKING: ClassVar = {
        "background_options": (),
        "context_management": ([],),
        "moderation": (),
        "truncation": ("disabled",),
    }

    input: Annotated[list[Annotated[Item, _ITEM]], MESSAGE_LIST] = Field(default_factory=list)
    instructions: str | None = None
    tools: Annotated[list[_Tool], TOOL_LIST] = Field(default_factory=list)
    tool_choice: _Choice = Mode(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: Count | None = None
    temperature: float | None = None
    top_p: Probability | None = None
    stream: bool = False
    include: list[str] = Field(default_factory=list, max_length=64, fail_fast=True)
    top_logprobs: TopCount = 0
    metadata: Annotated[dict[str, str], Field(max_length=16)] = Field(default_factory=dict)
    prompt_cache_options: CacheOptions = CacheOptions()

    # Not OpenAI's. As in a chat completion, whose ranges apply.
    seed: int | None = None
    top_k: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, fix in _STATEFUL.items():
            if given.get(name):
                raise FieldError(name, f"is not supported, as shardwise stores nothing; {fix}", "unsupported_parameter")
        return {name: value for name, value in given.items() if name not in _STATEFUL}

    @field_validator("input", mode="before")
    @classmethod
    def _list_items(cls, given: Any) -> Any:
        if not isinstance(given, str | list):
            raise ValueError("give text, or a list of items")
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        # A reference may be an id alone.
        return [{"type": "item_reference"} if isinstance(i, dict) and i.keys() == {"id"} else i for i in given]

    @model_validator(mode="after")
    def _check_together(self) -> "ResponsesBody":
        if not self.input and not self.instructions:
            raise FieldError(
                "input", "is missing or empty; give text, or at least one item", "missing_required_parameter"
            )
        if (count := len(self.functions)) > limits.MAX_TOOLS:
            raise FieldError("tools", f"holds {count} functions; send at most {limits.MAX_TOOLS}")
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", f'needs logprobs; add "{_LOGPROBS}" to include')
        if self.logprobs and self.tools:
            message = (
                f'cannot have "{_LOGPROBS}" beside tools, as a call has no place for them; use /v1/chat/completions'
            )
            raise FieldError("include", message, "unsupported_parameter")
        return self

    @property
    def logprobs(self) -> bool:
        """All else that can be included belongs to hosted tools, images or hidden reasoning."""
        return _LOGPROBS in self.include

    @property
    def functions(self) -> list[tuple[Namespace | None, FunctionTool]]:
        found: list[tuple[Namespace | None, FunctionTool]] = []
        for tool in self.tools:
            found += [(tool, member) for member in tool.tools] if isinstance(tool, Namespace) else [(None, tool)]
        return found


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a function, since chat templates have no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
