"""The launcher's own messages, as far as --log_level and --quiet want them."""

import argparse
import contextlib
import sys
from collections.abc import Iterable

LEVELS = ("debug", "info", "warning", "error", "critical")


class Console:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._level = min(LEVELS.index("error" if flags.quiet else flags.log_level), LEVELS.index("error"))

    def _print(self, level: str, text: str) -> None:
        if LEVELS.index(level) >= self._level:
            with contextlib.suppress(OSError):  # The terminal may be gone, and the ranks must still be stopped.
                print(text, file=sys.stderr, flush=True)

    def debug(self, text: str) -> None:
        self._print("debug", f"shardwise: {text}")

    def say(self, text: str) -> None:
        self._print("info", f"shardwise: {text}")

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self._print("warning", f"warning: {warning}")

    def error(self, text: str) -> None:
        self._print("error", f"error: {text}")
