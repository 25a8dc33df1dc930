"""The routes for a caller in this process, with no socket."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.types import ASGIApp, Message

from shardwise.server.access import Access
from shardwise.server.app import make_app
from shardwise.server.limits import Limits
from shardwise.server.served import ServedModel

Post = Callable[[str, bytes], Awaitable[tuple[int, bytes]]]  # From a path and a body to a status and a body.


async def _post(app: ASGIApp, path: str, content: bytes) -> tuple[int, bytes]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": content})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    await app({"type": "http", "method": "POST", "path": path, "headers": headers, "client": None}, incoming.get, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


@contextlib.asynccontextmanager
async def local_server(model: ServedModel, limits: Limits) -> AsyncIterator[Post]:
    """Cancelling a call cancels its request."""
    app = make_app(model, limits, Access())
    async with app.router.lifespan_context(app):
        yield functools.partial(_post, app)
