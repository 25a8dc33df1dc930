"""The body of a chat completion."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from pydantic import Field, field_validator, model_validator

from shardwise.server import limits
from shardwise.server.images import Content, Image, images_in
from shardwise.server.schema import Count, FieldError, JsonObject, Object, OpenAiBody, TopCount, check_field_of_type
from shardwise.server.variants import MESSAGE_LIST, MODE_AS_OBJECT, TOOL_LIST, ImageAtUrl, by_type, joined_content
from shardwise.text.conventions import Effort

_ROLE_OF_FIELD = {"tool_call_id": "tool"} | dict.fromkeys(["tool_calls", "reasoning", "reasoning_content"], "assistant")


class TextPart(Object):
    IGNORED = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str

    @property
    def value(self) -> str:
        return self.text


class ImageUrl(Object):
    url: ImageAtUrl
    detail: Literal["auto", "low", "high", "original"] = "auto"  # The model's image processor chooses the size.


class ImagePart(Object):
    IGNORED = TextPart.IGNORED

    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _wrap_url(cls, url: Any) -> Any:
        return {"url": url} if isinstance(url, str) else url

    @property
    def value(self) -> Image:
        return self.image_url.url


_Parts = Annotated[list[Annotated[TextPart | ImagePart, by_type(TextPart, ImagePart)]], MESSAGE_LIST]


class _FunctionWrapper(Object):
    """A tool, a call and a named choice each put their fields under `function`."""

    LACKING: ClassVar = {"custom": ()}

    type: Literal["function"] = "function"


class CalledFunction(Object):
    IGNORED = frozenset({"parsed_arguments"})  # OpenAI's client adds it to our message.

    name: str
    arguments: str = ""


class Call(_FunctionWrapper):
    IGNORED = frozenset({"index"})  # Left from assembling a stream.

    id: str
    function: CalledFunction


class Function(Object):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class FunctionTool(_FunctionWrapper):
    IGNORED = frozenset({"cache_control"})

    function: Function


class AllowedTools(Object):
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionTool], TOOL_LIST]


class ToolChoice(Object):
    LACKING: ClassVar = {"custom": ()}

    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _check_details(self) -> "ToolChoice":
        for name in ("function", "allowed_tools"):
            check_field_of_type(self, name, name)
        return self


class Message(Object):
    # Clients send our own messages back, with what they added to them.
    IGNORED = frozenset({"annotations", "cache_control", "parsed", "provider_specific_fields"})
    LACKING: ClassVar = {"function_call": (), "audio": (), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Content | None, joined_content(_Parts, keeps_empty=True)] = None
    name: str | None = None
    tool_calls: Annotated[list[Call], TOOL_LIST] = Field(default_factory=list)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # The older name.

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise FieldError("content", "is missing; add it", "missing_required_parameter")
        if self.tool_call_id is None and self.role == "tool":
            raise FieldError("tool_call_id", "is missing; add it", "missing_required_parameter")
        if images_in(self.content or "") and self.role not in ("user", "tool"):
            raise FieldError("content", 'holds an image; move it to the role "user"')
        for name, role in _ROLE_OF_FIELD.items():
            if getattr(self, name) and self.role != role:
                raise FieldError(name, f'belongs to the role "{role}"; leave it out')
        return self


Messages = Annotated[list[Message], Field(min_length=1), MESSAGE_LIST]


class Conversation(Object):
    """The fields that make a chat's prompt."""

    messages: Messages
    tools: Annotated[list[FunctionTool], TOOL_LIST] = Field(default_factory=list)
    reasoning_effort: Effort | None = None

    # Not OpenAI's. They have vLLM's names.
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: JsonObject | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _bound_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if (size := len(pydantic_core.to_json(arguments))) > limits.MAX_TEMPLATE_ARGUMENT_BYTES:
            raise ValueError(f"it takes {size} bytes as JSON; send at most {limits.MAX_TEMPLATE_ARGUMENT_BYTES}")
        return arguments

    @model_validator(mode="after")
    def _check_ending(self) -> "Conversation":
        if self.add_generation_prompt and self.continue_final_message:
            raise FieldError("add_generation_prompt", "contradicts continue_final_message; set one of them to false")
        if self.add_generation_prompt is False and not self.continue_final_message:
            message = "can be false only with continue_final_message; set that to true, or leave this out"
            raise FieldError("add_generation_prompt", message, "unsupported_parameter")
        return self


class ChatBody(OpenAiBody, Conversation):
    IGNORED = frozenset(
        {"metadata", "prediction", "prompt_cache_options", "prompt_cache_retention", "service_tier", "store"}
    )
    LACKING: ClassVar = {
        "audio": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Annotated[ToolChoice, MODE_AS_OBJECT] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check_pairs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs; set logprobs to true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise FieldError("max_tokens", "differs from max_completion_tokens; give only one of them")
        return self
