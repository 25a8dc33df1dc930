"""Errors for clients, by default in the shape that OpenAI's clients expect."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from starlette.responses import Response

from shardwise.errors import ArgumentError, Error, InputError, OutOfMemoryError, RankTimeoutError, StateError

_LONGEST_QUOTE = 80
_LONGEST_MESSAGE = 1000  # A chat template's complaint can quote the whole chat.


class ApiError(Exception):
    """`param` is the field at fault, and `code` is for programs to compare."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, str(self)), vars(self)

    @classmethod
    def of(cls, error: Error) -> "ApiError":
        if isinstance(error, InputError | ArgumentError):
            return cls(400, shortened(str(error), _LONGEST_MESSAGE))
        if isinstance(error, OutOfMemoryError):
            return cls(503, str(error), code="out_of_memory")
        return cls(503 if isinstance(error, StateError | RankTimeoutError) else 500, str(error), code="engine_error")


ErrorBody = Callable[[ApiError], dict[str, Any]]


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: ApiError, error_body: ErrorBody = openai_error) -> Response:
    return Response(json.dumps(error_body(error)), error.status, error.headers, "application/json")


def shortened(text: str, length: int = _LONGEST_QUOTE) -> str:
    return text if len(text) <= length else text[:length] + "..."


def quoted(value: Any) -> str:
    """A client's value as it wrote it, in a few characters however large it is."""
    if isinstance(value, list) and value:
        return "[...]"
    if isinstance(value, dict) and value:
        return "{...}"
    return shortened(json.dumps(shortened(value) if isinstance(value, str) else value, ensure_ascii=False))


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Names the field behind input that the library refuses."""
    try:
        yield
    except (ArgumentError, InputError) as error:
        message = shortened(str(error), _LONGEST_MESSAGE)
        message = message if param in message else f"{param}: {message}"
        raise ApiError(400, message, param=param, code="invalid_value") from None
