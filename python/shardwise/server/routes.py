"""What a module gives the server to add a route, and what the route may use."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol

from starlette.types import Send

from shardwise.server.access import Identity, cache_scope
from shardwise.server.errors import ApiError, ErrorBody, openai_error
from shardwise.server.formats import Usage
from shardwise.server.limits import Limits
from shardwise.server.relay import Relay
from shardwise.server.schema import Body, SomeBody
from shardwise.server.served import ServedModel

_WRITE_BYTES = 2**18  # Of a whole reply, before other requests have a turn.


@dataclass
class Tally:
    """What one request has come to so far. Times are those of `time.monotonic`."""

    arrived: float = field(default_factory=time.monotonic)
    id: str | None = None
    usage: Usage = field(default_factory=Usage)
    first_token: float | None = None
    longest_choice: int = 0
    failure_event: Callable[[ApiError], str] | None = None  # Set once a stream has begun, to end it with an error.


@dataclass(frozen=True)
class Context:
    """For preparing one request, on a worker's thread."""

    model: ServedModel
    limits: Limits
    identity: Identity = ()

    def cache_scope(self, body: Body) -> str:
        return cache_scope(self.identity, body)


@dataclass(frozen=True)
class Exchange:
    """For answering one request, on the event loop."""

    send: Send
    relay: Relay
    tally: Tally
    compile: Callable[[Identity, Callable[[], None]], Awaitable[None]]  # Runs a client's job on a thread for grammars.

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        named = [(b"x-request-id", self.tally.id.encode())] if self.tally.id else []
        await self.send({"type": "http.response.start", "status": 200, "headers": headers + named})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        await self.send({"type": "http.response.body", "body": data, "more_body": not last})

    async def send_json(self, parts: Iterable[bytes | bytearray]) -> None:
        parts = list(parts)
        await self.start([(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))])
        body = bytearray()
        for part in parts:
            for start in range(0, len(part), _WRITE_BYTES):
                if len(body) >= _WRITE_BYTES:
                    await self.write(bytes(body))
                    await asyncio.sleep(0)
                    body.clear()
                body += part[start : start + _WRITE_BYTES]
        await self.write(bytes(body), last=True)


class Work(Protocol):
    @property
    def places(self) -> int:
        """How much of the queue it takes."""

    async def run(self, exchange: Exchange) -> None:
        """Is cancelled when the client leaves."""


class Ready:
    """Work that needs no engine, and so was done while it was prepared."""

    places = 1

    def __init__(self, document: dict[str, Any]) -> None:
        # Unlike `dumps`, `iterencode` lets go of the GIL while it writes a long list.
        self._content = "".join(json.JSONEncoder(separators=(",", ":")).iterencode(document)).encode()

    async def run(self, exchange: Exchange) -> None:
        await exchange.send_json([self._content])


@dataclass(frozen=True)
class AfterImages:
    """The rest of a preparation, which reads images, and so is left to the threads for those.

    It gets a function that raises once the client has left.
    """

    prepare: Callable[[Callable[[], None]], Work]


Prepared = Work | AfterImages


@dataclass(frozen=True)
class Route(Generic[SomeBody]):
    """A POST of JSON. The server checks the key, the limits and the queue, and parses the body."""

    path: str
    body: type[SomeBody]
    prepare: Callable[[Context, SomeBody], Prepared]
    error_body: ErrorBody = openai_error
    generates: bool = True  # A model that only embeds refuses such a route.
