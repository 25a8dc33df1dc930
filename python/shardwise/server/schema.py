"""The bodies of requests. Every field is honoured, known to change nothing, or refused by name."""

import difflib
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator, model_validator

from shardwise.server import limits
from shardwise.server.errors import ApiError, quoted, shortened

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Probability = Annotated[float, Field(ge=0, le=1)]
_Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_ONE_SEED: TypeAdapter[int | None] = TypeAdapter(_Seed | None)
_SEEDS: TypeAdapter[list[int]] = TypeAdapter(
    Annotated[list[_Seed], Field(max_length=limits.MAX_CHOICES, fail_fast=True)]
)
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]


class _FieldError(ValueError):
    """Blames one field of the object that is being validated. The message follows the field's path."""

    def __init__(self, field: str, message: str, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # Fields that change no result.
    LACKING: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # Fields that would, with the values at which they do not.

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        """Null stands for a field's default throughout."""
        if not isinstance(given, dict):
            raise ValueError("give an object")
        fields, kept = cls.model_fields, {}
        for name, value in given.items():
            if value is None or name in cls.IGNORED:
                continue
            if name in fields:
                kept[name] = value
            elif name not in cls.LACKING:
                close = difflib.get_close_matches(shortened(name), fields, n=1, cutoff=0.8)
                advice = f"did you mean {close[0]}?" if close else "leave it out"
                raise _FieldError(name, f"is not a field that shardwise knows; {advice}", "unknown_parameter")
            elif value not in (neutral := cls.LACKING[name]):
                other = f", or give {json.dumps(neutral[0])}" if neutral else ""
                raise _FieldError(name, f"is not supported by shardwise; leave it out{other}", "unsupported_parameter")
        return kept


class StreamOptions(_Object):
    IGNORED = frozenset({"include_obfuscation"})

    include_usage: bool = False


class Body(_Object):
    """What both routes take. A sampling field that is None comes from the model's generation settings."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] = 1
    max_tokens: _Count | None = None
    stop: Annotated[list[_Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | list[int] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)

    # Not OpenAI's. Models set them, so a client needs a way to change them.
    top_k: _Count | None = None
    min_p: _Probability | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None

    # Requests share cached prefixes only if they agree in all of these. The salt is vLLM's field.
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None

    @field_validator("seed", mode="plain")
    @classmethod
    def _one_or_several(cls, seed: Any) -> Any:
        """A union would put the names of its members into the path of an error."""
        return (_SEEDS if isinstance(seed, list) else _ONE_SEED).validate_python(seed, strict=True)

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _number_tokens(cls, biases: Any) -> Any:
        if not isinstance(biases, dict) or len(biases) > limits.MAX_BIASES:
            raise ValueError(f"give an object of at most {limits.MAX_BIASES} token ids, each with its bias")
        for key in biases:
            if not (key.isascii() and key.isdecimal() and len(key) < 10):
                raise ValueError(f'the key {quoted(key)} is no token id; give one such as "42"')
        return {int(key): bias for key, bias in biases.items()}


class CompletionBody(Body):
    LACKING: ClassVar = {"suffix": ("",)}

    prompt: list[Any]  # Each text, or a list of ids.
    max_tokens: _Count = 16
    logprobs: _TopCount | None = None
    echo: bool = False
    best_of: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> list[Any]:
        several = isinstance(prompt, list) and len(prompt) > 0 and isinstance(prompt[0], str | list)
        prompts: list[Any] = prompt if several else [prompt]
        if len(prompts) > limits.MAX_CHOICES:
            raise ValueError(f"it holds {len(prompts)} prompts; send at most {limits.MAX_CHOICES} at a time")
        if not all(isinstance(p, str) or (isinstance(p, list) and set(map(type, p)) <= {int}) for p in prompts):
            raise ValueError("give text, a list of token ids, or a list of either")
        return prompts

    @model_validator(mode="after")
    def _check_choices(self) -> "CompletionBody":
        if self.best_of not in (None, self.n):
            message = "is not supported by shardwise unless it equals n; leave it out, and choose by logprobs"
            raise _FieldError("best_of", message, "unsupported_parameter")
        if len(self.prompt) * self.n > limits.MAX_CHOICES:
            asked = f"asks for {self.n} choices of each of {len(self.prompt)} prompts"
            raise _FieldError("n", f"{asked}; ask for at most {limits.MAX_CHOICES} in all")
        return self


class TextPart(_Object):
    IGNORED = frozenset({"prompt_cache_breakpoint"})
    LACKING: ClassVar = {"image_url": (), "input_audio": (), "file": (), "refusal": ()}

    type: Literal["text"]
    text: str


class Message(_Object):
    IGNORED = frozenset({"annotations"})  # Clients send our own messages back.
    LACKING: ClassVar = {"tool_calls": ([],), "tool_call_id": (), "function_call": (), "audio": (), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _list_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("give text, or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @field_validator("content")
    @classmethod
    def _join_parts(cls, parts: list[TextPart]) -> list[TextPart]:
        """Leaves one part, so that the parser's process hands back few objects however many it got."""
        return parts if len(parts) == 1 else [TextPart(type="text", text="\n".join(part.text for part in parts))]

    def for_template(self) -> dict[str, str]:
        """Templates know the developer by the older name."""
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": self.content[0].text}
        return message if self.name is None else message | {"name": self.name}


class ChatBody(Body):
    IGNORED = frozenset(
        [
            "metadata",
            "parallel_tool_calls",
            "prediction",
            "prompt_cache_options",
            "prompt_cache_retention",
            "service_tier",
            "store",
        ]
    )
    LACKING: ClassVar = {
        "audio": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "reasoning_effort": (),
        "response_format": ({"type": "text"},),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0

    # Not OpenAI's. They have vLLM's names.
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _bound_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if (size := len(pydantic_core.to_json(arguments))) > limits.MAX_TEMPLATE_ARGUMENT_BYTES:
            raise ValueError(f"it takes {size} bytes as JSON; send at most {limits.MAX_TEMPLATE_ARGUMENT_BYTES}")
        return arguments

    @model_validator(mode="after")
    def _check_pairs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise _FieldError("top_logprobs", "needs logprobs; set logprobs to true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise _FieldError("max_tokens", "differs from max_completion_tokens; give only one of them")
        if self.add_generation_prompt and self.continue_final_message:
            raise _FieldError("add_generation_prompt", "contradicts continue_final_message; set one of them to false")
        if self.add_generation_prompt is False and not self.continue_final_message:
            message = "can be false only with continue_final_message; set that to true, or leave this out"
            raise _FieldError("add_generation_prompt", message, "unsupported_parameter")
        return self


def _path(steps: tuple[int | str, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{shortened(step)}" for step in steps).removeprefix(".")


def _explain(problem: pydantic_core.ErrorDetails) -> ApiError:
    cause, path = problem.get("ctx", {}).get("error"), _path(problem["loc"])
    if isinstance(cause, _FieldError):
        path = _path((*problem["loc"], cause.field))
        return ApiError(400, f"{path} {cause}", param=path, code=cause.code)
    if problem["type"] == "missing":
        return ApiError(400, f"{path} is missing; add it", param=path, code="missing_required_parameter")
    advice = cause or problem["msg"].replace("Input", "it", 1).replace(" after validation", "")
    message = f"{path or 'the body'}={quoted(problem['input'])} is not valid: {advice}"
    return ApiError(400, message, param=path or None, code="invalid_value")


SomeBody = TypeVar("SomeBody", bound=Body)


def parse(kind: type[SomeBody], content: bytes) -> SomeBody:
    try:
        fields = pydantic_core.from_json(content, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON ({error}); send an object in UTF-8", code="invalid_json") from None
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False)[0]) from None
