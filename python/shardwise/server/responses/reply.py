"""A response's JSON, whole or as events. One walk over the pieces makes both, so they cannot differ."""

import json
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shardwise.server.errors import ApiError, openai_error
from shardwise.server.formats import Format, Piece, Usage
from shardwise.server.responses.schema import Mode, ResponsesBody, flat_name
from shardwise.server.schema import Object
from shardwise.server.served import ServedModel
from shardwise.tools import ToolCall

_Event = tuple[str, dict[str, Any]]  # The type after "response.", and the other fields.
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class _Written:
    """JSON that is text already: logprobs, and the request's own fields. Both can be megabytes."""

    parts: list[str]


def _json(value: Any) -> Iterator[str]:
    if isinstance(value, _Written):
        yield from value.parts
    elif isinstance(value, dict):
        yield "{"
        for place, (name, member) in enumerate(value.items()):
            yield f',"{name}":' if place else f'"{name}":'
            yield from _json(member)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for place, member in enumerate(value):
            yield "," if place else ""
            yield from _json(member)
        yield "]"
    else:
        yield _encode(value)


def _as_given(value: Object) -> dict[str, Any]:
    return value.model_dump(by_alias=True, exclude_none=True, serialize_as_any=True)


def _settings(model: ServedModel, body: ResponsesBody) -> dict[str, _Written]:
    """What a response repeats of its request."""
    repeated = ["instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "prompt_cache_key"]
    repeated += ["safety_identifier", "temperature", "top_logprobs", "top_p", "user"]
    settings = {name: getattr(body, name) for name in repeated} | {
        "model": model.name,
        "tools": [_as_given(tool) for tool in body.tools],
        "tool_choice": body.tool_choice.type if isinstance(body.tool_choice, Mode) else _as_given(body.tool_choice),
        "text": {"format": _as_given(body.text.format)},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": False,
        "background": False,
        "previous_response_id": None,
        "truncation": "disabled",
    }
    return {name: _Written([_encode(value)]) for name, value in settings.items()}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _item_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass
class _TextItem:
    """A message or the reasoning, as far as it has come. Either has one part."""

    is_message: bool
    index: int
    texts: list[str] = field(default_factory=list)
    entries: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._id = _item_id("msg" if self.is_message else "rs")
        self._kind = "output_text" if self.is_message else "reasoning_text"
        self._place = {"item_id": self._id, "output_index": self.index, "content_index": 0}

    def _logprobs(self, entries: list[str]) -> dict[str, Any]:
        return {"logprobs": _Written(["[", ",".join(entries), "]"])} if self.is_message else {}

    def _part(self) -> dict[str, Any]:
        annotations: dict[str, Any] = {"annotations": []} if self.is_message else {}
        return {"type": self._kind, "text": "".join(self.texts), **annotations, **self._logprobs(self.entries)}

    def document(self, status: str) -> dict[str, Any]:
        kind = {"type": "message", "role": "assistant"} if self.is_message else {"type": "reasoning", "summary": []}
        return {"id": self._id, **kind, "status": status, "content": [] if status == "in_progress" else [self._part()]}

    def open(self) -> Iterator[_Event]:
        yield "output_item.added", {"output_index": self.index, "item": self.document("in_progress")}
        yield "content_part.added", {**self._place, "part": self._part()}

    def add(self, text: str, entries: list[str]) -> _Event:
        self.texts.append(text)
        self.entries += entries
        return f"{self._kind}.delta", {**self._place, "delta": text, **self._logprobs(entries)}

    def close(self, item: dict[str, Any]) -> Iterator[_Event]:
        (part,) = item["content"]
        result = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield f"{self._kind}.done", {**self._place, **result}
        yield "content_part.done", {**self._place, "part": part}
        yield "output_item.done", {"output_index": self.index, "item": item}


class ResponseWriter(Format):
    ID_PREFIX = "resp_"

    def __init__(self, model: ServedModel, body: ResponsesBody) -> None:
        super().__init__(model)
        self._settings = _settings(model, body)
        self._namespaced = {
            flat_name(namespace.name, function.name): {"namespace": namespace.name, "name": function.name}
            for namespace, function in body.functions
            if namespace
        }
        self._output: list[dict[str, Any]] = []
        self._item: _TextItem | None = None
        self._entries: list[str] = []  # Logprobs that wait for a message.
        self._status = "in_progress"
        self._sequence_number = 0

    def opening(self, usage: Usage) -> str:
        return self._stream((kind, {"response": self._response()}) for kind in ("created", "in_progress"))

    def events(self, piece: Piece) -> str:
        return self._stream(self._advance(piece))

    def closing(self, usage: Usage) -> str:
        return self._stream([(self._status, {"response": self._response(usage)})])

    def failure(self, error: ApiError) -> str:
        """Codex looks for `response.failed`, while OpenAI's client raises only on an event that has `error`."""
        self._status = "failed"
        if self._item:
            self._output.append(self._item.document("incomplete"))
        reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._stream([("failed", {"response": self._response() | {"error": reason}, **openai_error(error)})])

    def keep(self, piece: Piece) -> None:
        for _ in self._advance(piece):
            pass

    def whole(self, usage: Usage) -> Iterable[bytes]:
        return (part.encode() for part in _json(self._response(usage)))

    def _stream(self, events: Iterable[_Event]) -> str:
        parts: list[str] = []
        for kind, fields in events:
            head = {"type": f"response.{kind}", "sequence_number": self._sequence_number}
            parts += [f"event: response.{kind}\ndata: ", *_json(head | fields), "\n\n"]
            self._sequence_number += 1
        return "".join(parts)

    def _response(self, usage: Usage | None = None) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "usage": usage and _usage(usage),
            **self._settings,
        }

    def _advance(self, piece: Piece) -> Iterator[_Event]:
        self._entries += [entry[0] for entry in piece.logprobs or ()]
        if piece.reasoning:
            yield from self._write(piece.reasoning, is_message=False)
        if piece.call:
            yield from self._call(piece.call)
        # Clients index the output, so it is never empty.
        needs_message = piece.finish_reason and (self._entries or not (self._output or self._item))
        if piece.text or needs_message:
            yield from self._write(piece.text, is_message=True)
        if piece.finish_reason:
            self._status = "incomplete" if piece.finish_reason == "length" else "completed"
            yield from self._close(self._status)

    def _write(self, text: str, *, is_message: bool) -> Iterator[_Event]:
        if not self._item or self._item.is_message != is_message:
            yield from self._close("completed")
            self._item = _TextItem(is_message, len(self._output))
            yield from self._item.open()
        entries: list[str] = []
        if is_message:
            entries, self._entries = self._entries, []
        yield self._item.add(text, entries)

    def _close(self, status: str) -> Iterator[_Event]:
        if item := self._item:
            self._item = None
            self._output.append(item.document(status))
            yield from item.close(self._output[-1])

    def _call(self, call: ToolCall) -> Iterator[_Event]:
        yield from self._close("completed")
        names = self._namespaced.get(call.name, {"name": call.name})
        item = {"id": _item_id("fc"), "type": "function_call", "call_id": call.id, **names}
        index = {"output_index": len(self._output)}
        place = {"item_id": item["id"], **index}
        self._output.append(item | {"arguments": call.arguments, "status": "completed"})
        yield "output_item.added", {**index, "item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", {**place, "delta": call.arguments}
        yield "function_call_arguments.done", {**place, "arguments": call.arguments}
        yield "output_item.done", {**index, "item": self._output[-1]}
