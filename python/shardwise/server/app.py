"""The routes, and what stands around all of them."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from shardwise.errors import Error
from shardwise.server import completions, embeddings, tokenizing
from shardwise.server.access import Access
from shardwise.server.endpoint import Endpoint
from shardwise.server.errors import ApiError, error_response, openai_error, quoted
from shardwise.server.gate import ONE_MODEL, Gate
from shardwise.server.limits import Limits
from shardwise.server.messages import route as messages
from shardwise.server.metrics import Metrics
from shardwise.server.queue import Queue
from shardwise.server.relay import Relay
from shardwise.server.responses import route as responses
from shardwise.server.served import ServedModel
from shardwise.server.workers import Workers

_POST_ROUTES = [*completions.ROUTES, *responses.ROUTES, *messages.ROUTES, *embeddings.ROUTES, *tokenizing.ROUTES]
POST_PATHS = [route.path for route in _POST_ROUTES]
_GET_PATHS = ["/v1/models", ONE_MODEL, "/health", "/metrics"]


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = ", ".join([f"POST {path}" for path in POST_PATHS] + [f"GET {path}" for path in _GET_PATHS])
    message = f"{quoted(request.method + ' ' + request.scope['path'])} is not a route; the routes are {routes}"
    raise ApiError(error.status_code, message, code="unknown_url", headers=error.headers)


def _entry(base: ServedModel, name: str) -> dict[str, Any]:
    entry = {"id": name, "object": "model", "created": base.created, "owned_by": "shardwise"}
    return entry | {"max_model_len": base.context} | ({} if name == base.name else {"parent": base.name})


def make_app(model: ServedModel, limits: Limits, access: Access) -> FastAPI:
    queue, relay, workers = Queue(limits.queue), Relay(model.engine), Workers()
    metrics = Metrics(model.engine, queue)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(workers), relay.listening():
            yield

    async def list_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [_entry(model, name) for name in model.names]})

    async def one_model(request: Request) -> Response:
        return JSONResponse(_entry(model, model.chosen_by(request.path_params["id"]).name))

    async def health(_: Request) -> Response:
        try:
            model.engine.stats()
        except Error as error:
            return error_response(ApiError(503, str(error), code="engine_error"))
        return JSONResponse({"status": "ok"})

    async def report_metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=kind)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    for route in _POST_ROUTES:
        endpoint = Endpoint(route, model, limits, queue, relay, workers)
        app.router.routes.append(Route(route.path, endpoint, methods=["POST"]))
    for path, handler in zip(_GET_PATHS, [list_models, one_model, health, report_metrics], strict=True):
        app.router.routes.append(Route(path.replace("{id}", "{id:path}"), handler, methods=["GET"]))
    app.add_exception_handler(HTTPException, _no_such_route)
    error_bodies = {route.path: route.error_body for route in _POST_ROUTES} | dict.fromkeys(_GET_PATHS, openai_error)
    app.add_middleware(Gate, routes=error_bodies, access=access, metrics=metrics)
    if access.origins:  # Around the gate, since a preflight has no key, and a page must be able to read an error.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-request-id"],
        )
    return app
