"""The two ways of sending a reply: as server-sent events, or whole."""

import time
from typing import Protocol

from shardwise.server.errors import ApiError
from shardwise.server.formats import Format, Piece
from shardwise.server.routes import Exchange

_LONGEST_SILENCE = 10  # Seconds. A tool call is held until it is whole, and a proxy would give up meanwhile.
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds events back.
]


class Reply(Protocol):
    async def add(self, pieces: list[Piece]) -> None: ...

    async def finish(self) -> None: ...


class EventStream:
    """The status goes out with the first event, so a request that fails in the queue still gets its own."""

    def __init__(self, exchange: Exchange, form: Format) -> None:
        self._exchange = exchange
        self._form = form
        self._started = False
        self._written = time.monotonic()

    async def add(self, pieces: list[Piece]) -> None:
        pieces = [piece for piece in pieces if not piece.is_empty]
        now, tally = time.monotonic(), self._exchange.tally
        if not pieces and now - self._written < _LONGEST_SILENCE:
            return
        events = "" if self._started else self._form.opening(tally.usage)
        events += "".join(map(self._form.events, pieces)) if pieces else ": keep-alive\n\n"
        if not self._started:
            self._started, tally.failure_event = True, self._form.failure
            await self._exchange.start(_EVENT_HEADERS)
        self._written = now
        await self._exchange.write(events.encode())

    async def finish(self) -> None:
        await self._exchange.write(self._form.closing(self._exchange.tally.usage).encode(), last=True)


class WholeReply:
    def __init__(self, exchange: Exchange, form: Format, limit: int) -> None:
        self._exchange = exchange
        self._form = form
        self._limit = limit
        self._size = 0

    async def add(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._form.keep(piece)
            self._size += piece.size
        if self._size > self._limit:  # Its tokens are longer than was reckoned.
            message = f"the reply has passed the server's limit of {self._limit} bytes; ask for less, or stream it"
            raise ApiError(400, message, code="reply_too_large")

    async def finish(self) -> None:
        await self._exchange.send_json(self._form.whole(self._exchange.tally.usage))
