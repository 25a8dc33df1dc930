"""Errors as OpenAI's clients expect them."""

import json
from collections.abc import Mapping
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

    def json(self) -> str:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return json.dumps({"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}})

    def response(self) -> Response:
        return Response(self.json(), self.status, self.headers, "application/json")


def shortened(text: str, length: int = _LONGEST_QUOTE) -> str:
    return text if len(text) <= length else text[:length] + "..."


def quoted(value: Any) -> str:
    """A client's value as it wrote it, in a few characters however large it is."""
    if isinstance(value, list) and value:
        return "[...]"
    if isinstance(value, dict) and value:
        return "{...}"
    return shortened(json.dumps(shortened(value) if isinstance(value, str) else value, ensure_ascii=False))
