"""The routes."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.routing import Route

from shardwise.errors import Error
from shardwise.server.access import Access
from shardwise.server.endpoint import Endpoint
from shardwise.server.errors import ApiError, quoted
from shardwise.server.formats import ChatFormat, CompletionFormat
from shardwise.server.gate import Gate
from shardwise.server.limits import Limits
from shardwise.server.metrics import Metrics
from shardwise.server.orders import chat_order, completion_order
from shardwise.server.queue import Queue
from shardwise.server.relay import Relay
from shardwise.server.schema import ChatBody, CompletionBody
from shardwise.server.served import ServedModel
from shardwise.server.workers import Workers

_ROUTES = {
    "/v1/completions": "POST",
    "/v1/chat/completions": "POST",
    "/v1/models": "GET",
    "/health": "GET",
    "/metrics": "GET",
}


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = ", ".join(f"{method} {path}" for path, method in _ROUTES.items())
    message = f"{quoted(request.method + ' ' + request.scope['path'])} is not a route; the routes are {routes}"
    return ApiError(error.status_code, message, code="unknown_url", headers=error.headers).response()


def make_app(model: ServedModel, limits: Limits, access: Access) -> FastAPI:
    queue, relay, workers = Queue(limits.queue), Relay(model.engine), Workers()
    metrics = Metrics(model.engine, queue)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(workers), relay.listening():
            yield

    async def list_models(_: Request) -> Response:
        entry = {"id": model.name, "object": "model", "created": model.created, "owned_by": "shardwise"}
        return JSONResponse({"object": "list", "data": [entry | {"max_model_len": model.context}]})

    async def health(_: Request) -> Response:
        try:
            model.engine.stats()
        except Error as error:
            return ApiError(503, str(error), code="engine_error").response()
        return JSONResponse({"status": "ok"})

    async def report_metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=kind)

    shared = (model, limits, queue, relay, workers)
    handlers: dict[str, Callable[..., Any]] = {
        "/v1/completions": Endpoint(CompletionBody, completion_order, CompletionFormat, *shared),
        "/v1/chat/completions": Endpoint(ChatBody, chat_order, ChatFormat, *shared),
        "/v1/models": list_models,
        "/health": health,
        "/metrics": report_metrics,
    }
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    for path, method in _ROUTES.items():
        app.router.routes.append(Route(path, handlers[path], methods=[method]))
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Gate, routes=_ROUTES, access=access, metrics=metrics)
    return app
