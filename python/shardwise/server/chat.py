"""The one path of all chat routes. A route translates its body into a `ChatRequest`, and supplies a `Format`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from shardwise._core import RequestSpec
from shardwise.errors import MissingExtraError, UnsupportedError
from shardwise.server import limits
from shardwise.server.choices import Generation
from shardwise.server.constraints import Constraint, constrain
from shardwise.server.errors import ApiError, blaming
from shardwise.server.formats import Format
from shardwise.server.images import Content, Sources, images_in
from shardwise.server.orders import Prompt, check_reply, make_order
from shardwise.server.prompts import check_prompt, within_context
from shardwise.server.routes import AfterImages, Context, Prepared, Work
from shardwise.server.schema import Sampling
from shardwise.tools import Tool, ToolUse
from shardwise.vision import ImagePrompt, Reading
from shardwise.vision.pictures import MAX_IMAGES
from shardwise.vision.reader import ImageTooLongError


@dataclass(frozen=True)
class ChatCall:
    id: str
    name: str
    arguments: str | Mapping[str, Any]  # An object, or its JSON.

    def for_template(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class ChatMessage:
    role: Literal["system", "user", "assistant", "tool"]
    content: Content = ""
    _: KW_ONLY
    reasoning: str | None = None
    calls: Sequence[ChatCall] = ()
    call_id: str | None = None  # Of the call that a tool's message answers.
    name: str | None = None

    def for_template(self, sources: Sources) -> dict[str, Any]:
        calls = [call.for_template() for call in self.calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls, "tool_call_id": self.call_id}
        given = {name: value for name, value in (more | {"name": self.name}).items() if value}
        return {"role": self.role, "content": sources.for_template(self.content), **given}


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    sampling: Sampling
    messages: Sequence[ChatMessage]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None
    parallel_tool_calls: bool = True
    constraint: Constraint | None = None
    reasoning_effort: str | None = None
    thinking: bool | None = None
    continue_final_message: bool = False
    template_arguments: Mapping[str, Any] | None = None
    top_logprobs: int | None = None  # None for no logprobs at all.
    max_tokens_is_cap: bool = False  # If the context has less room than max_tokens, the reply gets what there is.
    names: Mapping[str, str] = field(default_factory=dict)  # The route's own for OpenAI's fields, where they differ.

    def name_of(self, openai_field: str) -> str:
        return self.names.get(openai_field, openai_field)

    @property
    def effort(self) -> str | None:
        if self.thinking is None:
            return self.reasoning_effort
        return (self.reasoning_effort or "medium") if self.thinking else "none"


def _prepared(context: Context, request: ChatRequest, prepare: Callable[[Reading], Work]) -> Prepared:
    """Refuses images that can never be read before any is fetched."""
    count, param = sum(len(images_in(message.content)) for message in request.messages), request.name_of("messages")
    if count and (refusal := context.model.vision.refusal):
        raise ApiError(400, f"{param} holds an image, and {refusal}", param=param, code="unsupported_value")
    if count > MAX_IMAGES:
        raise ApiError(
            400, f"{param} holds {count} images; send at most {MAX_IMAGES}", param=param, code="invalid_value"
        )

    def read(check: Callable[[], None] = lambda: None) -> Work:
        with Reading(context.model.vision, context.cache_scope(request.sampling), check) as reading:
            return prepare(reading)

    return AfterImages(read) if count else read()


@contextlib.contextmanager
def _reading_images(context: Context, request: ChatRequest) -> Iterator[None]:
    model, param = context.model, request.name_of("messages")
    try:
        with within_context(model, param):
            yield
    except ImageTooLongError as error:
        message = f"the maximum context length is {model.context} tokens{model.context_note}, and {error}"
        raise ApiError(400, message, param=param, code="context_length_exceeded") from None
    except (MissingExtraError, UnsupportedError) as error:
        raise ApiError(400, str(error), param=param, code="unsupported_value") from None


def _prompt(context: Context, request: ChatRequest, limit: int, reading: Reading) -> ImagePrompt:
    """A text that is far beyond `limit` tokens is refused early."""
    model, param = context.model, request.name_of("messages")
    if not model.tokenizer.has_chat_template:
        message = f"{model.name} has no chat template; use /v1/completions, or serve a model that was tuned for chat"
        raise ApiError(400, message, param=param)
    sources = Sources(context.limits)
    with _reading_images(context, request):
        return reading.chat(
            model.tokenizer,
            [message.for_template(sources) for message in request.messages],
            tools=[tool.for_template() for tool in request.tools] or None,
            reasoning_effort=request.effort,
            continue_final_message=request.continue_final_message,
            template_arguments=request.template_arguments,
            limit=limit,
        )


def counting_work(context: Context, request: ChatRequest, answer: Callable[[list[int]], Work]) -> Prepared:
    """`answer` gets the prompt's ids, which may be more than the context holds."""
    limit = context.model.longest_text
    return _prepared(context, request, lambda reading: answer(_prompt(context, request, limit, reading).ids))


def _tool_use(request: ChatRequest) -> ToolUse:
    with blaming(request.name_of("tools")):
        ToolUse(request.tools)
    with blaming(request.name_of("tool_choice")):
        return ToolUse(request.tools, request.tool_choice, request.allowed_tools, request.parallel_tool_calls)


def _max_tokens(context: Context, request: ChatRequest, ids: list[int]) -> int:
    """Refuses a prompt or a reply that is too long."""
    model, reply_limit, name = context.model, context.limits.reply_bytes, request.name_of("max_tokens")
    max_tokens, top = request.sampling.max_tokens, request.top_logprobs
    logprob_bytes = 0 if top is None else (1 + top) * limits.CHAT_LOGPROB_BYTES
    step_bytes = request.sampling.n * (limits.TOKEN_BYTES + logprob_bytes)
    room = max(1, min(model.context - len(ids), reply_limit // step_bytes))
    if max_tokens is None or (request.max_tokens_is_cap and max_tokens > room):
        max_tokens = room
    check_prompt(model, ids, max_tokens, request.name_of("messages"), name)
    check_reply(max_tokens * step_bytes, reply_limit, f"top_logprobs, n or {name}")
    return max_tokens


def _constrain(context: Context, request: ChatRequest, use: ToolUse, ids: list[int], specs: list[RequestSpec]) -> None:
    """One grammar covers the reasoning, the text and the calls."""
    model, constraint = context.model, request.constraint
    if constraint and request.continue_final_message:
        message = f"{constraint.param} describes a whole reply, so it cannot continue a message; leave one of them out"
        raise ApiError(400, message, param=constraint.param, code="invalid_value")
    rule, tools = constraint and constraint.rule(), request.name_of("tools")
    with blaming(tools):
        lark = model.reply_format.grammar(ids, use, rule, continues=request.continue_final_message)
    if lark:
        constrain(model, request.sampling, specs, lark, constraint.param if constraint else tools)


def chat_work(context: Context, request: ChatRequest, form: Format) -> Prepared:
    return _prepared(context, request, functools.partial(_generation, context, request, form))


def _generation(context: Context, request: ChatRequest, form: Format, reading: Reading) -> Work:
    model, use, continues = context.model, _tool_use(request), request.continue_final_message
    prompt = _prompt(context, request, model.context, reading)
    ids = prompt.ids
    max_tokens = _max_tokens(context, request, ids)
    prompts = [Prompt(ids, opens_text=not continues)]
    order = make_order(context, request.sampling, prompts, max_tokens, request.top_logprobs, turn_ends=model.turn_ends)
    add_grammar = functools.partial(_constrain, context, request, use, ids, order.requests)
    if request.constraint or use.needs_grammar:
        order.add_grammar = add_grammar
    else:
        add_grammar()  # There is none, but a model may be unable to call tools at all.
    order.parsers = [
        model.reply_format.parser(ids, use, texts=model.token_texts, stops=order.stops, continues=continues)
        for _ in order.requests
    ]
    with _reading_images(context, request):
        reading.attach(order.requests, prompt.images)
    return Generation(context, order, form)
