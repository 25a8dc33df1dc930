"""A route that takes a body. It is plain ASGI, so that nothing stands between a token and its socket."""

import asyncio
import functools
from dataclasses import dataclass
from typing import Generic

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from shardwise.server.access import Identity
from shardwise.server.errors import ApiError, quoted
from shardwise.server.limits import Limits
from shardwise.server.queue import Queue
from shardwise.server.relay import Relay
from shardwise.server.routes import Context, Exchange, Prepared, Route, Tally
from shardwise.server.schema import SomeBody
from shardwise.server.served import ServedModel
from shardwise.server.workers import Workers


@dataclass
class Endpoint(Generic[SomeBody]):
    route: Route[SomeBody]
    model: ServedModel
    limits: Limits
    queue: Queue
    relay: Relay
    workers: Workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        content = await _read_json(request, self.limits)
        answer = asyncio.create_task(self._answer(content, send, request.state.identity, request.state.tally))
        departure = asyncio.create_task(_departure(receive))
        try:
            done, _ = await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            departure.cancel()
        if answer not in done:
            raise ClientDisconnect
        answer.result()

    async def _answer(self, content: bytes, send: Send, identity: Identity, tally: Tally) -> None:
        if self.route.generates:
            self.model.check_generates()
        prepare = functools.partial(self._prepare, identity)
        with self.queue.places(1):
            work = await self.workers.prepare(self.route.body, content, prepare)
        with self.queue.places(work.places):
            await work.run(Exchange(send, self.relay, tally, self.workers.compile))

    def _prepare(self, identity: Identity, body: SomeBody) -> Prepared:
        model = self.model.chosen_by(getattr(body, "model", None))
        return self.route.prepare(Context(model, self.limits, identity), body)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read_json(request: Request, limits: Limits) -> bytes:
    # A web page can send the other usual types to a local port without the browser's asking first.
    kind = request.headers.get("content-type", "")
    if kind.partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, f"the Content-Type is {quoted(kind)}; send application/json", code="unsupported_media_type")
    try:
        return await asyncio.wait_for(_read(request, limits.body_bytes), limits.patience)
    except asyncio.TimeoutError:
        message = f"the body did not arrive within {limits.patience:g} s; send it again"
        raise ApiError(408, message, code="request_timeout", headers={"connection": "close"}) from None


async def _read(request: Request, limit: int) -> bytes:
    def check(size: int) -> None:
        if size > limit:
            message = f"the body is larger than the server's limit of {limit} bytes; send less at a time"
            raise ApiError(413, message, code="request_too_large")

    check(int(request.headers.get("content-length", 0)))
    content = bytearray()
    async for part in request.stream():
        content += part
        check(len(content))
    return bytes(content)
