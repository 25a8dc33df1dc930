"""uvicorn's HTTP connection, with bounds on how long a client can hold it and the event loop."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

_READ_BYTES = 8192  # asyncio would read 256 KiB, which as chunks of one byte take h11 half a second.


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """Closes when a client takes more than `patience` seconds to reach the end of a request's headers.

    The time runs from the connection's start, and for later requests from the first byte after a reply. It therefore
    also covers the rest of a body that was refused. uvicorn itself times only the silence after a reply.
    """

    def __init__(self, *arguments: Any, patience: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._patience = patience
        self._timer: asyncio.TimerHandle | None = None
        self._buffer = bytearray(_READ_BYTES)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))
        if self.cycle and not self.cycle.response_complete:
            self._stop_timer()
        else:
            self._start_timer()

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self._patience, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
