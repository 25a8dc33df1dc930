"""Downloads an image from a host that the server's operator has named."""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Collection
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from shardwise.errors import InputError
from shardwise.server.errors import quoted

_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 3
_PIECE = 2**16


class _RefusedError(Exception):
    """Its text goes on from an image's name and URL."""


def fetch(name: str, url: str, hosts: Collection[str], limit: int, deadline: float) -> bytes:
    """`hosts` are names, with a port where that is not the scheme's own. Every redirect must stay among them."""
    try:
        place: str | bytes = url
        for _ in range(1 + _MAX_REDIRECTS):
            if isinstance(place := _get(str(place), hosts, limit, deadline), bytes):
                return place
        reason = f"which redirects more than {_MAX_REDIRECTS} times"
    except _RefusedError as error:
        reason = str(error)
    except (OSError, ValueError, http.client.HTTPException) as error:
        is_late = time.monotonic() >= deadline
        reason = "which did not arrive in time" if is_late else f"which cannot be fetched ({type(error).__name__})"
    raise InputError(f"{name} is at {quoted(url)}, {reason}; send it as a data URL")


def _get(url: str, hosts: Collection[str], limit: int, deadline: float) -> bytes | str:
    """The content, or the URL that this one redirects to."""
    parts = urlsplit(url)
    if not (kind := _CONNECTIONS.get(parts.scheme)) or not parts.hostname:
        raise _RefusedError("which leads to no web address")
    host, port = parts.hostname, parts.port or kind.default_port
    spelled = f"[{host}]" if ":" in host else host
    if f"{spelled}:{port}" not in hosts and not (spelled in hosts and port == kind.default_port):
        raise _RefusedError(f"and the server's --allowed-image-host does not name {quoted(f'{spelled}:{port}')}")
    target = quote(urlunsplit(("", "", parts.path or "/", parts.query, "")), safe="%/?&=:@+,;!$'()*[]")
    with contextlib.closing(kind(host, port, timeout=max(deadline - time.monotonic(), 0.001))) as connection:
        connection.connect()
        # The socket's timeout holds for each read, so a host that trickles its bytes would never meet it.
        alarm = threading.Timer(deadline - time.monotonic(), _cut, [connection.sock])
        alarm.start()
        try:
            connection.request("GET", target, headers={"accept": "image/*", "user-agent": "shardwise"})
            with connection.getresponse() as response:
                if response.status in _REDIRECTS:
                    return urljoin(url, response.getheader("location", ""))
                content = _read(response, limit)
        finally:
            alarm.cancel()
    if time.monotonic() >= deadline:
        raise TimeoutError
    return content


def _cut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Below TLS, whose state belongs to the reading thread.


def _read(response: http.client.HTTPResponse, limit: int) -> bytes:
    if response.status != 200:
        raise _RefusedError(f"which answers with status {response.status}")
    content = bytearray()
    while piece := response.read(_PIECE):
        content += piece
        if len(content) > limit:
            raise _RefusedError("which takes the request's images beyond the server's --max-body-bytes")
    return bytes(content)
