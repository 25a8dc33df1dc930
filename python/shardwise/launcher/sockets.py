"""Ports, and connections between hosts in which both ends prove that they hold the same key."""

import contextlib
import hmac
import secrets
import socket
import threading
from collections.abc import Callable, Iterator

_CONNECT_SECONDS = 5
_PROOF_BYTES = 32


@contextlib.contextmanager
def reserved_port(address: str, wanted: int | None, warn: list[str]) -> Iterator[int]:
    """Holds a port for the whole job, so that no other launcher takes it before the job listens on it."""
    with socket.socket() as holder:
        try:
            holder.bind((address, wanted or 0))
        except OSError as error:
            holder.bind((address, 0))
            warn.append(f"port {wanted} cannot be used ({error.strerror}), so this job takes {holder.getsockname()[1]}")
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # After binding, so only the job gets in.
        yield holder.getsockname()[1]


def listen(port: int) -> socket.socket:
    """On all of this host's addresses."""
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual)


def _receive(connection: socket.socket) -> bytes:
    data = b""
    while len(data) < _PROOF_BYTES:
        if not (more := connection.recv(_PROOF_BYTES - len(data))):
            raise ConnectionError("another program answers there")
        data += more
    return data


def _handshake(connection: socket.socket, key: str, own_role: bytes, other_role: bytes) -> None:
    """The roles are the same in every release, so that two releases get far enough to compare their versions."""
    connection.settimeout(_CONNECT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    challenge = secrets.token_bytes(_PROOF_BYTES)
    connection.sendall(challenge)
    connection.sendall(hmac.digest(key.encode(), own_role + _receive(connection), "sha256"))
    if not hmac.compare_digest(_receive(connection), hmac.digest(key.encode(), other_role + challenge, "sha256")):
        raise ConnectionError("another program answers there")
    connection.settimeout(None)


def connect(address: str, port: int, key: str) -> socket.socket:
    """Raises OSError unless a `Server` with this key is there."""
    try:
        connection = socket.create_connection((address, port), _CONNECT_SECONDS)
    except UnicodeError as error:
        raise OSError("that is no host name") from error
    try:
        _handshake(connection, key, b"caller", b"answerer")
    except OSError:
        connection.close()
        raise
    return connection


class Server:
    """Listens on all of this host's addresses. Each client that holds the key goes to `on_connect`, on a thread."""

    def __init__(self, port: int, key: str, on_connect: Callable[[socket.socket], object]) -> None:
        self._listener = listen(port)
        self._key, self._on_connect = key, on_connect
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):  # The listener has been closed.
            while True:
                threading.Thread(target=self._authenticate, args=self._listener.accept()[:1], daemon=True).start()

    def _authenticate(self, connection: socket.socket) -> None:
        try:
            _handshake(connection, self._key, b"answerer", b"caller")
            self._on_connect(connection)
        except OSError:
            connection.close()

    def close(self) -> None:
        """Frees the port for another listener. Accepted connections stay open."""
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
