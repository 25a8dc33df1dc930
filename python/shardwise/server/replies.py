"""The two ways of sending a reply: as server-sent events, or whole."""

import asyncio
import collections
from typing import Protocol

from starlette.types import Send

from shardwise.server.errors import ApiError
from shardwise.server.formats import Format, Piece, Usage, WrittenChoice

_WRITE_BYTES = 2**18  # Of a whole reply, before other requests have a turn.
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds events back.
]


class Reply(Protocol):
    async def add(self, pieces: list[Piece]) -> None: ...

    async def finish(self, usage: Usage) -> None: ...


async def _start(send: Send, form: Format, headers: list[tuple[bytes, bytes]]) -> None:
    await send(
        {"type": "http.response.start", "status": 200, "headers": [*headers, (b"x-request-id", form.id.encode())]}
    )


class EventStream:
    """The status goes out with the first event, so a request that fails in the queue still gets its own."""

    def __init__(self, send: Send, form: Format, choices: int, *, with_usage: bool) -> None:
        self._send = send
        self._form = form
        self._choices = choices
        self._no_usage_yet = "null" if with_usage else None
        self._started = False

    async def add(self, pieces: list[Piece]) -> None:
        events = ""
        for piece in pieces:
            if piece.text or piece.logprobs or piece.finish_reason:
                events += f"data: {self._form.chunk(piece, self._no_usage_yet)}\n\n"
        if not events:
            return
        if not self._started:
            self._started = True
            openings = self._form.opening_chunks(self._choices, self._no_usage_yet)
            events = "".join(f"data: {chunk}\n\n" for chunk in openings) + events
            await _start(self._send, self._form, _EVENT_HEADERS)
        await self._send({"type": "http.response.body", "body": events.encode(), "more_body": True})

    async def finish(self, usage: Usage) -> None:
        counts = f"data: {self._form.chunk(None, usage.json())}\n\n" if self._no_usage_yet else ""
        await self._send({"type": "http.response.body", "body": f"{counts}data: [DONE]\n\n".encode()})


async def break_off(send: Send, error: ApiError) -> None:
    """Ends a stream that has begun. OpenAI's clients raise this event."""
    await send({"type": "http.response.body", "body": f"data: {error.json()}\n\n".encode()})


class WholeReply:
    def __init__(self, send: Send, form: Format, limit: int) -> None:
        self._send = send
        self._form = form
        self._limit = limit
        self._size = 0
        self._choices: dict[int, WrittenChoice] = collections.defaultdict(WrittenChoice)

    async def add(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            choice = self._choices[piece.index]
            self._size -= choice.size
            choice.add(piece)
            self._size += choice.size
        if self._size > self._limit:  # Its tokens are longer than was reckoned.
            message = f"the reply has passed the server's limit of {self._limit} bytes; ask for less, or stream it"
            raise ApiError(400, message, code="reply_too_large")

    async def finish(self, usage: Usage) -> None:
        parts = list(self._form.whole([self._choices[index] for index in sorted(self._choices)], usage))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
        await _start(self._send, self._form, headers)
        body = bytearray()
        for part in parts:
            for start in range(0, len(part), _WRITE_BYTES):
                if len(body) >= _WRITE_BYTES:
                    await self._send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                    await asyncio.sleep(0)
                    body.clear()
                body += part[start : start + _WRITE_BYTES]
        await self._send({"type": "http.response.body", "body": bytes(body)})
