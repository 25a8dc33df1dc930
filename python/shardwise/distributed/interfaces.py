"""This host's network interfaces, over IPv4."""

import contextlib
import fcntl
import os
import socket
import struct

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _addresses() -> dict[str, str]:
    """By the interface's name."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no address.
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", os.fsencode(name)))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found


def own_addresses() -> list[str]:
    """The likeliest for another host to reach comes first, and loopback last."""
    reached_by_ssh = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    return sorted(dict.fromkeys([*reached_by_ssh, *_addresses().values()]), key=is_loopback)


def interface_towards(host: str) -> str | None:
    """None if that is the loopback one, or cannot be told."""
    with contextlib.suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # This only looks up the route.
        own = probe.getsockname()[0]
        if not is_loopback(own):
            return next((name for name, address in _addresses().items() if address == own), None)
    return None
