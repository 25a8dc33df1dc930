"""The clients of serving.py, as a process that does as little as it can while the clock runs.

Reads a port and each client's requests as JSON from stdin. Each client streams its requests one after another.
"""

import asyncio
import gc
import json
import sys
import time
from typing import Any


class Client(asyncio.Protocol):
    def __init__(self) -> None:
        self._reads: list[tuple[float, bytes]] = []
        self._tail = b""
        self._answered: asyncio.Future[None] = asyncio.Future()
        self.exchanges: list[tuple[float, list[tuple[float, bytes]]]] = []

    def data_received(self, data: bytes) -> None:
        self._reads.append((time.perf_counter(), data))
        self._tail = (self._tail + data[-7:])[-7:]
        if len(self._reads) == 1 and not data.startswith(b"HTTP/1.1 200"):
            self._answered.set_exception(RuntimeError(f"the server refused a request: {data!r}"))
        elif self._tail == b"\r\n0\r\n\r\n":
            self._answered.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._answered.done():
            self._answered.set_exception(ConnectionError("the server closed a connection"))

    async def ask(self, transport: asyncio.WriteTransport, requests: list[bytes]) -> None:
        for request in requests:
            self._reads, self._answered = [], asyncio.Future()
            self.exchanges.append((time.perf_counter(), self._reads))
            transport.write(request)
            await self._answered


def http_request(fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def summary(sent: float, reads: list[tuple[float, bytes]]) -> dict[str, Any]:
    """Tokens that arrive together count as one arrival, so that a late server cannot hide behind gaps of zero."""
    events = [line[6:] for line in b"".join(data for _, data in reads).splitlines() if line.startswith(b"data: ")]
    if events[-1] != b"[DONE]":
        raise RuntimeError(f"a stream broke off: {events[-1]!r}")
    return {
        "arrivals": [at - sent for at, data in reads if b'"text":' in data],
        "usage": json.loads(events[-2])["usage"],
    }


async def run(port: int, work: list[list[dict[str, Any]]]) -> dict[str, Any]:
    loop = asyncio.get_running_loop()
    requests = [[http_request(fields) for fields in mine] for mine in work]
    connections = [await loop.create_connection(Client, "127.0.0.1", port) for _ in work]
    start = time.perf_counter()
    await asyncio.gather(*(client.ask(to, mine) for (to, client), mine in zip(connections, requests, strict=True)))
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "replies": [summary(*each) for _, client in connections for each in client.exchanges]}


if __name__ == "__main__":
    gc.disable()
    json.dump(asyncio.run(run(**json.load(sys.stdin))), sys.stdout)
