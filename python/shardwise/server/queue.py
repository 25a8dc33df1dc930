"""The bound on work that the server has taken on."""

import contextlib
from collections.abc import Iterator

from shardwise.server.errors import ApiError


class Queue:
    """Counts choices, running or waiting. The engine keeps their order."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        if count > self.capacity:  # Trying again would never help.
            message = f"the request asks for {count} choices, and the server's queue holds {self.capacity}; lower n"
            raise ApiError(400, message, param="n", code="invalid_value")
        if self.length + count > self.capacity:
            message = f"the server's queue of {self.capacity} choices is full; try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"retry-after": "1"})
        self.length += count
        try:
            yield
        finally:
            self.length -= count
