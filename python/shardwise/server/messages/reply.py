"""A message's JSON, whole or as events, and errors as Anthropic's clients expect them."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from shardwise.server.errors import ApiError
from shardwise.server.formats import Format, Piece, Usage, event
from shardwise.server.messages.schema import MessagesBody
from shardwise.server.messages.signatures import signature_of
from shardwise.server.served import ServedModel
from shardwise.tools import ToolCall

_Event = dict[str, Any]
_encode = json.JSONEncoder(separators=(",", ":")).encode
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # The shape has no code, so clients look for these words to decide to shorten a conversation.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    fields: dict[str, Any] = {"type": kind, "message": f"{lead}{error}"}
    if error.param == "thread":  # On this code, the client's tool runner goes on by sending whole conversations.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def _usage(usage: Usage) -> dict[str, Any]:
    """Anthropic's counts of input do not overlap."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _with_json(fields: dict[str, Any], name: str, text: str) -> str:
    """A call's arguments stay as the model wrote them. Python would round a number, or write 1e999 as Infinity."""
    return f'{_encode(fields)[:-1]},"{name}":{text}}}'


def _stream(events: Iterable[_Event]) -> str:
    return "".join(event(data, data["type"]) for data in events)


class MessageWriter(Format):
    """One walk over the pieces makes the events and the whole content, so they cannot differ."""

    ID_PREFIX = "msg_"

    def __init__(self, model: ServedModel, body: MessagesBody) -> None:
        super().__init__(model)
        self._model = model
        self._max_tokens = body.max_tokens
        self._stop_sequences = body.stop_sequences or []
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._content: list[str] = []  # The blocks that have ended, as JSON.
        self._kind: str | None = None  # Of the open block: "text" or "thinking".
        self._texts: list[str] = []
        self._last = Piece(0)

    def opening(self, usage: Usage) -> str:
        before = Usage(prompt_tokens=usage.prompt_tokens, cached_tokens=usage.cached_tokens)
        return _stream([{"type": "message_start", "message": self._message(before) | {"content": []}}])

    def events(self, piece: Piece) -> str:
        return _stream(self._advance(piece))

    def closing(self, usage: Usage) -> str:
        delta = {"type": "message_delta", "delta": self._ending(usage), "usage": _usage(usage)}
        return _stream([delta, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> str:
        return _stream([anthropic_error(error)])

    def keep(self, piece: Piece) -> None:
        for _ in self._advance(piece):
            pass

    def whole(self, usage: Usage) -> Iterable[bytes]:
        return [_with_json(self._message(usage), "content", f"[{','.join(self._content)}]").encode()]

    def _message(self, usage: Usage) -> dict[str, Any]:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._model.name}
        return {**head, **self._ending(usage), "usage": _usage(usage)}

    def _ending(self, usage: Usage) -> dict[str, str | None]:
        """A stop string of the model's own ends its turn."""
        if self._last.stop in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._last.stop}
        reason = self._last.finish_reason and _STOP_REASONS[self._last.finish_reason]
        is_full = usage.prompt_tokens + usage.completion_tokens >= self._model.context
        if reason == "max_tokens" and is_full and usage.completion_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _event(self, step: str, **fields: Any) -> _Event:
        return {"type": f"content_block_{step}", "index": len(self._content), **fields}

    def _advance(self, piece: Piece) -> Iterator[_Event]:
        if piece.reasoning:
            yield from self._write("thinking", piece.reasoning)
        if piece.text:
            yield from self._write("text", piece.text)
        if piece.call:
            yield from self._call(piece.call)
        if piece.finish_reason:
            self._last = piece
            yield from self._close()

    def _write(self, kind: str, text: str) -> Iterator[_Event]:
        if kind != self._kind:
            yield from self._close()
            self._kind, self._texts = kind, []
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield self._event("start", content_block={"type": kind, kind: "", **unsigned})
        self._texts.append(text)
        if kind == "text" or not self._omits_thinking:
            yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close(self) -> Iterator[_Event]:
        if not self._kind:
            return
        text = "".join(self._texts)
        block = {"type": "text", "text": text}
        if self._kind == "thinking":
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            block = {"type": "thinking", "thinking": shown, "signature": signature_of(omitted)}
            yield self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        yield self._event("stop")
        self._kind = None
        self._content.append(_encode(block))

    def _call(self, call: ToolCall) -> Iterator[_Event]:
        yield from self._close()
        block = {"type": "tool_use", "id": call.id, "name": call.name}
        yield self._event("start", content_block={**block, "input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments})
        yield self._event("stop")
        self._content.append(_with_json(block, "input", call.arguments))
