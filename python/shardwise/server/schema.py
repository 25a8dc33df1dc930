"""The bodies of requests. Every field is honoured, known to change nothing, or refused by name."""

import difflib
import functools
import itertools
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator, model_validator

from shardwise.grammar.rules import MAX_CHARACTERS
from shardwise.server import limits
from shardwise.server.errors import ApiError, quoted, shortened

_Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
_Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_ONE_SEED: TypeAdapter[int | None] = TypeAdapter(_Seed | None)
_SEEDS: TypeAdapter[list[int]] = TypeAdapter(
    Annotated[list[_Seed], Field(max_length=limits.MAX_CHOICES, fail_fast=True)]
)
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[list[_Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)]
JsonObject = dict[str, Any]  # `parse` bounds its size and depth.


class FieldError(ValueError):
    """Blames one field of the object that is being validated. The message follows the field's path."""

    def __init__(self, field: str, message: str, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class Object(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # Fields that change no result.
    LACKING: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # Fields that would, with the values at which they do not.

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        """Null stands for a field's default throughout."""
        if not isinstance(given, dict):
            raise ValueError("give an object")
        fields, kept = _field_names(cls), {}
        for name, value in given.items():
            if value is None or name in cls.IGNORED:
                continue
            if name in fields:
                kept[name] = value
            elif name not in cls.LACKING:
                close = difflib.get_close_matches(shortened(name), fields, n=1, cutoff=0.8)
                advice = f"did you mean {close[0]}?" if close else "leave it out"
                raise FieldError(name, f"is not a field that shardwise knows; {advice}", "unknown_parameter")
            elif value not in (neutral := cls.LACKING[name]):
                other = f", or give {json.dumps(neutral[0])}" if neutral else ""
                raise FieldError(name, f"is not supported by shardwise; leave it out{other}", "unsupported_parameter")
        return kept


def check_field_of_type(given: Any, name: str, kind: str, otherwise: str = "would have no effect") -> None:
    """The field `name` is given if, and only if, the object's `type` is `kind`."""
    if given.type == kind and getattr(given, name) is None:
        raise FieldError(name, "is missing; add it", "missing_required_parameter")
    if given.type != kind and getattr(given, name) is not None:
        raise FieldError(name, f'{otherwise}; set type to "{kind}"')


@functools.cache
def _field_names(kind: type[Object]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


class Body(Object):
    """What every route takes that runs the model."""

    model: str | None = None

    # Requests share cached prefixes only if they agree in all of these. The salt is vLLM's field.
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None


class Sampling(Body):
    """What every route takes that generates. A field that is None comes from the model's generation settings."""

    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    stop: Stops | None = None
    stream: bool = False
    seed: int | list[int] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)

    # Not OpenAI's. Models set them, so a client needs a way to change them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # Both -1 and 0 keep every token.
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None

    # vLLM's.
    ignore_eos: bool = False
    min_tokens: Count = 0
    stop_token_ids: list[int] = Field(default_factory=list, max_length=limits.MAX_STOP_TOKENS, fail_fast=True)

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


class StreamOptions(Object):
    IGNORED = frozenset({"include_obfuscation"})

    include_usage: bool = False


class JsonSchemaFormat(Object):
    IGNORED = frozenset({"name", "description", "strict"})  # Every schema is enforced, and the model sees none.

    definition: JsonObject = Field(alias="schema")  # pydantic's models have a method of that name.


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> "ResponseFormat":
        check_field_of_type(self, "json_schema", "json_schema", "would not be enforced")
        return self


class StructuredOutputs(Object):
    """vLLM's."""

    LACKING: ClassVar = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "disable_fallback": (False, True),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    definition: JsonObject | None = Field(None, alias="json")  # pydantic's models have a method of that name.
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None

    @field_validator("definition", mode="before")
    @classmethod
    def _read_text(cls, schema: Any) -> Any:
        if not isinstance(schema, str):
            return schema
        if len(schema) > MAX_CHARACTERS:  # The body's limit on objects and arrays does not see into a text.
            raise ValueError(f"it has {len(schema)} characters, and the limit is {MAX_CHARACTERS}; make it smaller")
        return pydantic_core.from_json(schema, allow_inf_nan=False)

    @model_validator(mode="after")
    def _check_one(self) -> "StructuredOutputs":
        if len(self.given) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    @property
    def given(self) -> dict[str, Any]:
        fields = {"json": self.definition, "regex": self.regex, "choice": self.choice, "grammar": self.grammar}
        given = {kind: value for kind, value in fields.items() if value is not None}
        return given | {"json_object": None} if self.json_object else given


class OpenAiBody(Sampling):
    """What completions and chat completions share."""

    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="after")
    def _check_one_constraint(self) -> "OpenAiBody":
        if self.structured_outputs and self.response_format.type != "text":
            raise FieldError("structured_outputs", "contradicts response_format; give only one of them")
        return self


class CompletionBody(OpenAiBody):
    LACKING: ClassVar = {"suffix": ("",)}

    prompt: list[Any]  # Each text, or a list of ids.
    max_tokens: Count = 16
    logprobs: TopCount | None = None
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
            raise FieldError("best_of", message, "unsupported_parameter")
        if len(self.prompt) * self.n > limits.MAX_CHOICES:
            asked = f"asks for {self.n} choices of each of {len(self.prompt)} prompts"
            raise FieldError("n", f"{asked}; ask for at most {limits.MAX_CHOICES} in all")
        return self


def _path(steps: tuple[int | str, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{shortened(step)}" for step in steps).removeprefix(".")


def _explain(problem: pydantic_core.ErrorDetails) -> ApiError:
    cause, path = problem.get("ctx", {}).get("error"), _path(problem["loc"])
    if isinstance(cause, FieldError):
        path = _path((*problem["loc"], cause.field))
        return ApiError(400, f"{path} {cause}", param=path, code=cause.code)
    if problem["type"] == "missing":
        return ApiError(400, f"{path} is missing; add it", param=path, code="missing_required_parameter")
    advice = cause or problem["msg"].replace("Input", "it", 1).replace(" after validation", "")
    message = f"{path or 'the body'}={quoted(problem['input'])} is not valid: {advice}"
    return ApiError(400, message, param=path or None, code="invalid_value")


SomeBody = TypeVar("SomeBody", bound=Object)


def validated(kind: type[SomeBody], fields: Any) -> SomeBody:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False)[0]) from None


def _check_containers(fields: dict[str, Any]) -> None:
    """A schema may hold any JSON. Collecting and freeing a million lists would pause every stream."""
    level: list[Any] = [fields]
    count = 0
    while level:
        count += len(level)
        if count > limits.MAX_CONTAINERS:
            message = f"the body holds more than {limits.MAX_CONTAINERS} objects and arrays; make its schemas smaller"
            raise ApiError(400, message, code="invalid_value")
        values = itertools.chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [value for value in values if isinstance(value, dict | list)]


def parse(kind: type[SomeBody], content: bytes) -> SomeBody:
    try:
        fields = pydantic_core.from_json(content, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        message = f"the body is not JSON ({error}); send an object in UTF-8"
        if "recursion limit" in str(error):  # pydantic has one type for all errors of JSON.
            message = "the body is nested more than 200 deep; flatten it, as with $ref in a schema"
        raise ApiError(400, message, code="invalid_json") from None
    body = validated(kind, fields)
    if content.count(b"[") + content.count(b"{") > limits.MAX_CONTAINERS:
        _check_containers(fields)
    return body
