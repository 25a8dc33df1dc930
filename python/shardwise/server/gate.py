"""What every request passes: the key's check on the way in; errors, metrics and the log on the way out."""

import logging
import time
import traceback
from collections.abc import Awaitable, Mapping

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardwise.errors import Error
from shardwise.server.access import Access
from shardwise.server.errors import ApiError, ErrorBody, error_response, openai_error
from shardwise.server.metrics import Metrics
from shardwise.server.routes import Tally

log = logging.getLogger("shardwise.server")

_CLIENT_LEFT = 499  # nginx's number.
_PROBES = ("/health", "/metrics")
ONE_MODEL = "/v1/models/{id}"


class Gate:
    """Nothing that a client wrote reaches the log or a label: no body, no path, and no message that may quote one."""

    def __init__(self, app: ASGIApp, *, routes: Mapping[str, ErrorBody], access: Access, metrics: Metrics) -> None:
        """`routes` has the shape of the errors at each path."""
        self._app = app
        self._routes = routes
        self._access = access
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = ONE_MODEL if scope["path"].startswith(ONE_MODEL.removesuffix("{id}")) else scope["path"]
        route = path if path in self._routes else "other"
        tally = scope.setdefault("state", {})["tally"] = Tally()
        status = 0

        def noting_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = status or message["status"]
            return send(message)

        try:
            self._access.check_key(scope, route)
            scope["state"]["identity"] = self._access.identify(scope)
            await self._app(scope, receive, noting_status)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            error, started = _public(cause), status != 0
            status = error.status
            if not started:
                await error_response(error, self._routes.get(route, openai_error))(scope, receive, send)
            elif tally.failure_event:
                await send({"type": "http.response.body", "body": tally.failure_event(error).encode()})
            # A future that holds an error is also held by its traceback. That cycle would keep the body in memory.
            traceback.clear_frames(cause.__traceback__)
        finally:
            self._metrics.record(route, status, tally)
            if route not in _PROBES:
                _log_request(route, status, tally)


def _public(cause: Exception) -> ApiError:
    if isinstance(cause, ApiError):
        return cause
    if isinstance(cause, Error):
        error = ApiError.of(cause)
        if error.status >= 500:  # The engine knows only ids, and these errors name none.
            log.error("%s", cause)
        return error
    log.error(
        "%s while serving a request:\n%s", type(cause).__name__, "".join(traceback.format_tb(cause.__traceback__))
    )
    return ApiError(500, "the server met an error of its own; its log has the details", code="internal_error")


def _log_request(route: str, status: int, tally: Tally) -> None:
    usage, work = tally.usage, ""
    if tally.id:
        counts = f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached), {usage.completion_tokens} new"
        work = f": {tally.id}, {counts}"
    log.info("%d %s in %.3f s%s", status, route, time.monotonic() - tally.arrived, work)
