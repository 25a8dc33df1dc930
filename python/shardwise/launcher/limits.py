"""How long the launcher waits."""

import os
import signal
from dataclasses import dataclass

from shardwise.errors import ConfigError

GRACE_SECONDS = 3.0  # From SIGTERM to SIGKILL, unless the launcher itself got SIGTERM.


def _seconds(name: str, default: float, least: float) -> float:
    text = os.environ.get(name) or str(default)
    try:
        if least <= float(text) <= 86_400:
            return float(text)
    except ValueError:
        pass
    raise ConfigError(f"{name}={text!r} cannot be used; give seconds from {least:g} to 86400, or unset it")


@dataclass(frozen=True)
class Limits:
    drain: float  # For ranks to finish their work when the launcher gets SIGTERM.
    silence: float  # Until the other end of a connection counts as lost.

    @classmethod
    def from_variables(cls) -> "Limits":
        return cls(_seconds("SHARDWISE_DRAIN_SECONDS", 30, 0), _seconds("SHARDWISE_SILENCE_SECONDS", 30, 2))

    @property
    def login(self) -> float:
        """For a host to accept the login and start Python, perhaps from a cold network disk."""
        return 4 * self.silence

    @property
    def rendezvous(self) -> float:
        """For the user to start a launcher on every host."""
        return 20 * self.silence

    def grace_after(self, number: int) -> float:
        return self.drain if number == signal.SIGTERM else GRACE_SECONDS
