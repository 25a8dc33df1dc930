"""One JSON object of a quantisation config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardwise.errors import ConfigError
from shardwise.families.config import ConfigReader

_MAX_SIZE = 2**24


class Settings:
    """`path` leads to it, for messages. A key whose value is null counts as missing."""

    def __init__(self, fields: object, path: str) -> None:
        if not isinstance(fields, Mapping):
            raise ConfigReader.refusal(path, fields, "give a JSON object")
        self.fields: Mapping[str, Any] = {str(key): value for key, value in fields.items() if value is not None}
        self.path = path

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields.get(key, default)

    def refusal(self, key: str, advice: str) -> ConfigError:
        return ConfigReader.refusal(f"{self.path}.{key}", self.get(key), advice)

    def inner(self, key: str) -> Settings:
        return Settings(self.get(key), f"{self.path}.{key}")

    def choice(self, key: str, choices: tuple[Any, ...], default: Any = None) -> Any:
        """Text may be in either case, and comes back as `choices` spell it."""
        value = self.get(key, default)
        for choice in choices:
            if type(value) is type(choice) and str(value).lower() == str(choice).lower():
                return choice
        raise self.refusal(key, f"use a checkpoint with {' or '.join(map(str, choices))}")

    def refuse_if_set(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise self.refusal(key, "use a checkpoint without it")

    def multiple(self, key: str, unit: int) -> int:
        if not _is_multiple(self.get(key), unit):
            raise self.refusal(key, f"use a checkpoint with a multiple of {unit}")
        return int(self.get(key))

    def block(self, key: str, unit: int) -> tuple[int, int]:
        """Outputs and inputs."""
        sizes = self.get(key)
        if not isinstance(sizes, list | tuple) or len(sizes) != 2 or not all(map(_is_multiple, sizes, (1, unit))):
            raise self.refusal(key, f"use a checkpoint whose blocks have a multiple of {unit} inputs")
        return sizes[0], sizes[1]

    def names(self, *keys: str) -> list[str]:
        """All that these lists hold."""
        for key in keys:
            listed = self.get(key, [])
            if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
                raise self.refusal(key, "give a list of modules")
        return [name for key in keys for name in self.get(key, [])]


def _is_multiple(value: object, unit: int) -> bool:
    return type(value) is int and 0 < value <= _MAX_SIZE and value % unit == 0
