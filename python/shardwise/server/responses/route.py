"""From a request for a response to a chat."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shardwise.server.chat import ChatCall, ChatMessage, ChatRequest, chat_work
from shardwise.server.constraints import Constraint
from shardwise.server.responses.reply import ResponseWriter
from shardwise.server.responses.schema import (
    AllowedTools,
    FunctionCall,
    FunctionCallOutput,
    Item,
    Message,
    NamedChoice,
    ReasoningItem,
    ResponsesBody,
    SchemaFormat,
    flat_name,
)
from shardwise.server.routes import Context, Prepared, Route
from shardwise.server.schema import Body, Sampling, validated
from shardwise.tools import Tool

_NAMES = {"messages": "input", "max_tokens": "max_output_tokens"}
_AS_IN_A_CHAT = (*Body.model_fields, "stream", "temperature", "top_p", "top_k", "seed")
_STREAMED_COPIES = 5  # Of the logprobs: in the deltas, and at the end of the text, the part, the item and the response.


def _turn(items: Sequence[Item]) -> ChatMessage:
    """The assistant's message that these items were parts of."""
    texts = [item.content for item in items if isinstance(item, Message) and isinstance(item.content, str)]
    thoughts = [item.content or item.summary for item in items if isinstance(item, ReasoningItem)]
    calls = [
        ChatCall(item.call_id, flat_name(item.namespace, item.name), item.arguments)
        for item in items
        if isinstance(item, FunctionCall)
    ]
    return ChatMessage("assistant", "\n".join(texts), reasoning="\n".join(filter(None, thoughts)), calls=calls)


def _messages(items: Sequence[Item]) -> Iterator[ChatMessage]:
    """An assistant's turn ends with its text, unless calls follow. Templates want the results right after those."""
    turn: list[Item] = []
    has_calls = False
    for item in items:
        other = None
        if isinstance(item, FunctionCallOutput):
            other = ChatMessage("tool", item.output, call_id=item.call_id)
        elif isinstance(item, Message) and item.role != "assistant":
            other = ChatMessage("user" if item.role == "user" else "system", item.content)
        has_calls |= isinstance(item, FunctionCall)
        if turn and (other or (isinstance(turn[-1], Message) and not has_calls)):
            yield _turn(turn)
            turn, has_calls = [], False
        if other:
            yield other
        else:
            turn.append(item)
    if turn:
        yield _turn(turn)


def _tools(body: ResponsesBody) -> Iterator[Tool]:
    """A namespace's description goes before that of its first function."""
    for namespace, function in body.functions:
        tool = Tool(function.name, function.description, function.parameters, function.strict)
        if namespace:
            tool = replace(tool, name=flat_name(namespace.name, tool.name))
            if namespace.description and function is namespace.tools[0]:
                tool = replace(tool, description=f"{namespace.description}\n\n{tool.description or ''}".rstrip())
        yield tool


def _tool_choice(body: ResponsesBody) -> dict[str, Any]:
    choice = body.tool_choice
    if isinstance(choice, NamedChoice):
        name = flat_name(choice.namespace, choice.name)
        return {"tool_choice": "required", "allowed_tools": [name], "parallel_tool_calls": False}
    parallel = {"parallel_tool_calls": body.parallel_tool_calls}
    if isinstance(choice, AllowedTools):
        names = [flat_name(tool.namespace, tool.name) for tool in choice.tools]
        return {"tool_choice": choice.mode, "allowed_tools": names, **parallel}
    return {"tool_choice": choice.type, **parallel}


def _constraint(body: ResponsesBody) -> Constraint | None:
    form = body.text.format
    if isinstance(form, SchemaFormat):
        return Constraint("json", form.definition, "text.format.schema")
    return Constraint("json_object", None, "text.format") if form.type == "json_object" else None


def _prepare(context: Context, body: ResponsesBody) -> Prepared:
    sampling = {name: getattr(body, name) for name in _AS_IN_A_CHAT} | {"max_tokens": body.max_output_tokens}
    instructions = [ChatMessage("system", body.instructions)] if body.instructions else []
    request = ChatRequest(
        sampling=validated(Sampling, sampling),
        messages=[*instructions, *_messages(body.input)],
        tools=list(_tools(body)),
        constraint=_constraint(body),
        reasoning_effort=body.reasoning.effort,
        top_logprobs=body.top_logprobs if body.logprobs else None,
        names=_NAMES,
        **_tool_choice(body),
    )
    if body.stream and body.logprobs:
        share = context.limits.reply_bytes // _STREAMED_COPIES
        context = replace(context, limits=replace(context.limits, reply_bytes=share))
    return chat_work(context, request, ResponseWriter(context.model, body))


ROUTES = [Route("/v1/responses", ResponsesBody, _prepare)]
