"""The bodies of requests for a message and for its count of tokens."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, field_validator, model_validator

from shardwise.server import limits
from shardwise.server.images import Content, Image
from shardwise.server.messages.signatures import omitted_in
from shardwise.server.schema import Count, FieldError, JsonObject, Object, Probability, Stops, check_field_of_type
from shardwise.server.variants import (
    MESSAGE_LIST,
    TOOL_LIST,
    ImageAtUrl,
    by_type,
    joined_content,
    joined_text,
    listed_content,
)
from shardwise.text.conventions import Effort
from shardwise.vision.pictures import from_base64

_MAX_BLOCKS = 4 * limits.MAX_MESSAGES  # Of all messages together.
_BILLING = "x-anthropic-billing-header:"


class TextBlock(Object):
    IGNORED = frozenset({"cache_control", "citations", "parsed_output"})  # Anthropic's client adds the last.

    type: Literal["text"]
    text: str

    @property
    def value(self) -> str:
        return self.text


def _decoded(data: Any) -> Image:
    if not isinstance(data, str):
        raise ValueError("give the image's file in base64")
    return Image(from_base64(data))


class Base64Source(Object):
    IGNORED = frozenset({"media_type"})  # The file itself says what it is.

    type: Literal["base64"]
    image: Annotated[Image, PlainValidator(_decoded)] = Field(alias="data")


class UrlSource(Object):
    type: Literal["url"]
    image: ImageAtUrl = Field(alias="url")


class ImageBlock(Object):
    IGNORED = frozenset({"cache_control"})

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, by_type(Base64Source, UrlSource)]

    @property
    def value(self) -> Image:
        return self.source.image


_TextBlocks = Annotated[list[Annotated[TextBlock, by_type(TextBlock)]], MESSAGE_LIST]
_Text = Annotated[str, joined_text(_TextBlocks)]
_ResultBlocks = Annotated[list[Annotated[TextBlock | ImageBlock, by_type(TextBlock, ImageBlock)]], MESSAGE_LIST]


class ToolUseBlock(Object):
    IGNORED = frozenset({"cache_control"})
    LACKING: ClassVar = {"caller": ({"type": "direct"},), "toolset_name": ()}

    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(Object):
    IGNORED = frozenset({"cache_control"})
    LACKING: ClassVar = {"toolset_name": ()}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Content, joined_content(_ResultBlocks)] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ThinkingBlock(Object):
    IGNORED = frozenset({"cache_control"})

    type: Literal["thinking"]
    thinking: str
    omitted: str = Field("", alias="signature")

    @field_validator("omitted")
    @classmethod
    def _read_signature(cls, signature: str) -> str:
        try:
            return omitted_in(signature)
        except ValueError:
            raise ValueError("send it back unchanged, or leave it out") from None


class RedactedThinkingBlock(Object):
    IGNORED = frozenset({"cache_control", "data"})  # Only another server's model could read it.

    type: Literal["redacted_thinking"]


Block = TextBlock | ImageBlock | ToolUseBlock | ToolResultBlock | ThinkingBlock | RedactedThinkingBlock
_BLOCK = by_type(
    TextBlock,
    ImageBlock,
    ToolUseBlock,
    ToolResultBlock,
    ThinkingBlock,
    RedactedThinkingBlock,
    advice_for={"document": "leave it out, or send its content as text or images"},
)


class Message(Object):
    LACKING: ClassVar = {"clear_at": ("never",), "output_config": ({},)}

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[Block, _BLOCK]], MESSAGE_LIST]

    @field_validator("content", mode="before")
    @classmethod
    def _list_blocks(cls, content: Any) -> Any:
        return listed_content(content, "blocks")

    @model_validator(mode="after")
    def _check_role(self) -> "Message":
        for place, block in enumerate(self.content):
            role = "user" if block.type in ("tool_result", "image") else "assistant"
            if block.type != "text" and self.role != role:
                raise FieldError(f"content[{place}]", f'is a {block.type} block; move it to the role "{role}"')
        return self


class CustomTool(Object):
    IGNORED = frozenset({"cache_control", "eager_input_streaming"})
    LACKING: ClassVar = {"allowed_callers": (["direct"],), "defer_loading": (False,)}

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: JsonObject
    input_examples: Annotated[list[JsonObject], TOOL_LIST] = Field(default_factory=list)
    strict: bool = False


_TOOL = by_type(CustomTool, advice="it has no built-in tools, so leave this one out, or add an input_schema and ")


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> "ToolChoice":
        check_field_of_type(self, "name", "tool")
        return self


class Thinking(Object):
    IGNORED = frozenset({"block_binding"})  # Any thinking block is accepted.

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Object):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")  # pydantic's models have a method of that name.


class OutputConfig(Object):
    LACKING: ClassVar = {"task_budget": ()}

    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(Object):
    user_id: str | None = None


class CountBody(Object):
    """The fields that make the prompt."""

    IGNORED = frozenset({"cache_control", "diagnostics", "inference_geo", "service_tier", "speed"})
    LACKING: ClassVar = {
        "compaction": (),
        "container": (),
        "context_management": ({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}, {"edits": []}, {}),
        "fallbacks": ([],),
        "mcp_servers": ([],),
        "resumption": (),
        "thread": (),
    }

    model: str | None = None
    messages: Annotated[list[Message], Field(min_length=1), MESSAGE_LIST]
    system: _Text = ""
    tools: Annotated[list[Annotated[CustomTool, _TOOL]], TOOL_LIST] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    metadata: Metadata = Metadata()

    @field_validator("system", mode="before")
    @classmethod
    def _empty_billing_block(cls, system: Any) -> Any:
        """Claude Code begins with a header in a block. It differs each time, and would defeat the prefix cache."""
        match system:
            case [{"text": str(text)} as first, *rest] if text.startswith(_BILLING) and "\n" not in text:
                return [{**first, "text": ""}, *rest]
        return system

    @model_validator(mode="after")
    def _check_together(self) -> "CountBody":
        if (count := sum(len(message.content) for message in self.messages)) > _MAX_BLOCKS:
            raise FieldError("messages", f"holds {count} blocks; send at most {_MAX_BLOCKS}")
        if self.output_format and self.output_config.format:
            raise FieldError("output_format", "is the older name of output_config.format; give only one of them")
        return self


class MessagesBody(CountBody):
    max_tokens: Count
    stop_sequences: Stops | None = None
    stream: bool = False
    temperature: Probability | None = None
    top_p: Probability | None = None
    top_k: Count | None = None

    # Not Anthropic's. As in a chat completion, whose ranges apply.
    seed: int | None = None
    cache_salt: str | None = None
