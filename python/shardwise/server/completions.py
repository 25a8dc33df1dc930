"""The routes /v1/completions and /v1/chat/completions."""

import dataclasses
from typing import Any

from shardwise.server.chat import ChatCall, ChatMessage, ChatRequest, chat_work
from shardwise.server.chat_schema import ChatBody, Conversation, Message, ToolChoice
from shardwise.server.choices import Generation
from shardwise.server.constraints import constraint_of
from shardwise.server.openai_formats import ChatFormat, CompletionFormat
from shardwise.server.orders import completion_order
from shardwise.server.routes import Context, Prepared, Route, Work
from shardwise.server.schema import CompletionBody, Sampling
from shardwise.tools import Tool


def _message(message: Message) -> ChatMessage:
    """Templates know the developer by the older name."""
    return ChatMessage(
        "system" if message.role == "developer" else message.role,
        message.content or "",
        reasoning=message.reasoning or message.reasoning_content,
        calls=[ChatCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls],
        call_id=message.tool_call_id,
        name=message.name,
    )


def conversation_request(body: Conversation, sampling: Sampling) -> ChatRequest:
    functions = [tool.function for tool in body.tools]
    return ChatRequest(
        sampling=sampling,
        messages=[_message(message) for message in body.messages],
        tools=[Tool(each.name, each.description, each.parameters, each.strict) for each in functions],
        reasoning_effort=body.reasoning_effort,
        continue_final_message=body.continue_final_message,
        template_arguments=body.chat_template_kwargs,
    )


def _tool_fields(choice: ToolChoice, parallel: bool) -> dict[str, Any]:
    if choice.function:
        return {"tool_choice": "required", "allowed_tools": [choice.function.name], "parallel_tool_calls": False}
    if subset := choice.allowed_tools:
        names = [tool.function.name for tool in subset.tools]
        return {"tool_choice": subset.mode, "allowed_tools": names, "parallel_tool_calls": parallel}
    return {"tool_choice": choice.type, "parallel_tool_calls": parallel}


def _chat(context: Context, body: ChatBody) -> Prepared:
    if body.max_completion_tokens is not None:
        body = body.model_copy(update={"max_tokens": body.max_completion_tokens})
    request = dataclasses.replace(
        conversation_request(body, body),
        constraint=constraint_of(body),
        top_logprobs=body.top_logprobs if body.logprobs else None,
        **_tool_fields(body.tool_choice, body.parallel_tool_calls),
    )
    return chat_work(context, request, ChatFormat(context.model, body))


def _completion(context: Context, body: CompletionBody) -> Work:
    return Generation(context, completion_order(context, body), CompletionFormat(context.model, body))


ROUTES: list[Route[Any]] = [
    Route("/v1/completions", CompletionBody, _completion),
    Route("/v1/chat/completions", ChatBody, _chat),
]
