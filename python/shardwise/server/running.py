"""The socket, the HTTP server on it, and the process around them."""

import atexit
import contextlib
import functools
import gc
import ipaddress
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import uvicorn

from shardwise.errors import ConfigError
from shardwise.server.access import Access
from shardwise.server.app import make_app
from shardwise.server.connection import Connection
from shardwise.server.gate import log
from shardwise.server.limits import Limits
from shardwise.server.served import ServedModel

_KEEP_ALIVE = 75  # Seconds. Longer than clients and proxies keep an idle connection, so that they close it first.


def _refusal(host: str, port: int, error: Exception) -> ConfigError:
    return ConfigError(f"cannot listen on {host!r}, port {port} ({error}); choose another --host or --port")


def bind(host: str, port: int) -> socket.socket:
    """Claims the address without listening yet: a mistake shows before the model loads, and no client waits for it."""
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        try:
            listener.bind(address)  # Without SO_REUSEADDR, which would let a second server bind it too.
        except OSError:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # An earlier server's connections linger.
            listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise _refusal(host, port, error) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Server(uvicorn.Server):
    """Listens from the moment it is made. Connections wait until `serve_until_stopped` takes them."""

    def __init__(self, model: ServedModel, listener: socket.socket, limits: Limits, access: Access) -> None:
        connection: Any = functools.partial(Connection, patience=limits.patience)
        config = uvicorn.Config(
            make_app(model, limits, access),
            http=connection,  # On h11, which bounds the size of a request's head. httptools does not.
            loop="asyncio",  # uvloop saved 1.5 of 32 microseconds a token; most go to the socket.
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # Or a client could claim another's address, and reach its cached prefixes.
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        super().__init__(config)
        # Connections inherit these. The kernel then drops a client that has vanished, or has stopped reading.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(1, int(limits.patience / 2)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * limits.patience))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # So that a restart need not wait for them.
        host, self.port = listener.getsockname()[:2]
        try:
            listener.listen(config.backlog)
        except OSError as error:
            raise _refusal(host, self.port, error) from None
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        self._listener = listener
        self._model = model

    def serve_until_stopped(self) -> None:
        self.run([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        log.info("serving %s at %s/v1, with a context of %d tokens", self._model.name, self.url, self._model.context)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("finishing the requests that have begun; a second signal ends them")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would raise the signal again after draining, and so end with a failing status."""
        self.should_exit = True
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def in_background(model: ServedModel, limits: Limits, access: Access | None = None) -> Iterator[Server]:
    """Serves on a free loopback port from another thread, for tests and benchmarks."""
    with bind("127.0.0.1", 0) as listener:
        server = Server(model, listener, limits, access or Access())
        thread = threading.Thread(target=server.serve_until_stopped, name="shardwise-server", daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.should_exit = True
            thread.join()


def tune_process() -> None:
    """For a process that does nothing but serve."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # The usual 1,024 is less than a full queue.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.collect()
    gc.freeze()  # A full collection would walk all that transformers imported, and stall every stream meanwhile.
    atexit.register(gc.unfreeze)  # Or libraries that PyTorch brings would report their objects as leaked.
    gc.set_threshold(10_000)  # Or parsing a large body would set off one full collection after another.
    sys.setswitchinterval(0.001)  # The loop waits this long for a thread that renders a template, at every wake.
