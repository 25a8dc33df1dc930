"""Reads one of sentence-transformers' configs. Every field is honoured, known to be irrelevant, or refused by name."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from shardwise.errors import ConfigError

_KINDS = {bool: "true or false", int: "a whole number", str: "text", dict: "an object"}


class Fields:
    def __init__(self, source: str, values: Mapping[str, Any]) -> None:
        self.source = source
        self._values = values
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        """`default` stands for null as well."""
        self._read.add(name)
        value = self._values.get(name)
        return default if value is None else value

    def typed(self, name: str, kind: type, default: Any = None) -> Any:
        value = self.get(name, default)
        if value is not None and type(value) is not kind:
            raise self.refusal(name, f"give {_KINDS[kind]}")
        return value

    def size(self, name: str) -> int | None:
        value: int | None = self.typed(name, int)
        if value is not None and value < 1:
            raise self.refusal(name, "give 1 or more")
        return value

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        value: str = self.typed(name, str, default)
        if value not in choices:
            raise self.refusal(name, f"shardwise implements only {', '.join(map(repr, choices))}")
        return value

    def part(self, name: str) -> "Fields":
        return Fields(f"{name} in {self.source}", self.typed(name, dict, {}))

    def rest(self) -> dict[str, Any]:
        """Those that have not been read."""
        return {name: value for name, value in self._values.items() if name not in self._read}

    def refusal(self, name: str, advice: str) -> ConfigError:
        return ConfigError(f"{self.source} has {name}={reprlib.repr(self._values.get(name))}; {advice}")

    def refuse_rest(self, *irrelevant: str) -> None:
        for name, value in self.rest().items():
            if name not in irrelevant and value not in (None, {}):
                raise self.refusal(name, "shardwise does not implement that, so use sentence-transformers")
