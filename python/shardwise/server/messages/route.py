"""From a request for a message to a chat."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from shardwise.server.chat import ChatCall, ChatMessage, ChatRequest, chat_work, counting_work
from shardwise.server.constraints import Constraint
from shardwise.server.errors import ApiError
from shardwise.server.images import joined
from shardwise.server.messages.reply import MessageWriter, anthropic_error
from shardwise.server.messages.schema import (
    Block,
    CountBody,
    CustomTool,
    ImageBlock,
    MessagesBody,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from shardwise.server.routes import Context, Prepared, Ready, Route
from shardwise.server.schema import Sampling, validated
from shardwise.tools import Tool

_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
_AS_IN_A_CHAT = ("max_tokens", "stream", "temperature", "top_p", "top_k", "seed", "cache_salt")
_LOW_BUDGET, _MEDIUM_BUDGET = 4096, 16384  # The most thinking tokens for which the effort is low, and medium.


def _turn(role: Literal["user", "assistant", "system"], blocks: Sequence[Block]) -> Iterator[ChatMessage]:
    """Results come before the user's text, since templates want them right after the calls."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        mark = "Error: " if result.is_error or result.status == "failed" else ""  # Templates have no such flag.
        content = mark + result.content if isinstance(result.content, str) else (mark,) * bool(mark) + result.content
        yield ChatMessage("tool", content, call_id=result.tool_use_id)
    text = joined(block.value for block in blocks if isinstance(block, TextBlock | ImageBlock) and block.value)
    thoughts = [block.thinking or block.omitted for block in blocks if isinstance(block, ThinkingBlock)]
    calls = [ChatCall(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUseBlock)]
    if text or not results:
        yield ChatMessage(role, text, reasoning="\n".join(filter(None, thoughts)), calls=calls)


def _messages(body: CountBody) -> list[ChatMessage]:
    """Consecutive messages of one role are one turn. An empty last turn of the assistant's is no prefill."""
    messages = [ChatMessage("system", body.system)] if body.system else []
    for role, turn in itertools.groupby(body.messages, lambda message: message.role):
        messages += _turn(role, [block for message in turn for block in message.content])
    last = messages[-1]
    if last.calls:
        message = "messages ends with a tool_use block; add a user's message with its tool_result"
        raise ApiError(400, message, param="messages", code="invalid_value")
    return messages[:-1] if last.role == "assistant" and not last.content else messages


def _tool(tool: CustomTool) -> Tool:
    examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples])) if examples else tool.description
    return Tool(tool.name, description, tool.input_schema, tool.strict)


def _effort(body: CountBody) -> str | None:
    budget = body.thinking.budget_tokens if body.thinking else None
    if body.output_config.effort or budget is None:
        return body.output_config.effort
    return "low" if budget <= _LOW_BUDGET else "medium" if budget <= _MEDIUM_BUDGET else "high"


def _constraint(body: CountBody) -> Constraint | None:
    places = {"output_config.format": body.output_config.format, "output_format": body.output_format}
    return next((Constraint("json", form.definition, f"{name}.schema") for name, form in places.items() if form), None)


def _request(body: CountBody, sampling: dict[str, Any]) -> ChatRequest:
    messages, choice = _messages(body), body.tool_choice
    return ChatRequest(
        sampling=validated(Sampling, {"user": body.metadata.user_id, **sampling}),
        messages=messages,
        tools=[_tool(tool) for tool in body.tools],
        tool_choice=_CHOICES[choice.type],
        allowed_tools=None if choice.name is None else [choice.name],
        parallel_tool_calls=not (choice.disable_parallel_tool_use or choice.type == "tool"),
        constraint=_constraint(body),
        reasoning_effort=_effort(body),
        thinking=body.thinking.type != "disabled" if body.thinking else None,
        continue_final_message=bool(messages) and messages[-1].role == "assistant",
        max_tokens_is_cap=True,
    )


def _prepare(context: Context, body: MessagesBody) -> Prepared:
    sampling = {name: getattr(body, name) for name in _AS_IN_A_CHAT} | {"stop": body.stop_sequences}
    return chat_work(context, _request(body, sampling), MessageWriter(context.model, body))


def _count(context: Context, body: CountBody) -> Prepared:
    return counting_work(context, _request(body, {}), lambda ids: Ready({"input_tokens": len(ids)}))


ROUTES: list[Route[Any]] = [
    Route("/v1/messages", MessagesBody, _prepare, anthropic_error),
    Route("/v1/messages/count_tokens", CountBody, _count, anthropic_error),
]
