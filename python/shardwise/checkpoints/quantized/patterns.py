"""The lists of modules in a quantisation config."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


def _runs(name: str) -> Iterator[str]:
    """Every run of its dotted parts, the longest first."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        yield from (".".join(parts[first : first + length]) for first in range(len(parts) - length + 1))


class Patterns(Generic[_Value]):
    """A pattern is "re:" and a regular expression, a glob, or whole parts of a name. Raises re.error."""

    def __init__(self, values: Mapping[str, _Value]) -> None:
        self._plain: dict[str, _Value] = {}
        self._expressions: list[tuple[re.Pattern[str], _Value]] = []
        for pattern, value in values.items():
            if pattern.startswith("re:"):
                self._expressions.append((re.compile(pattern.removeprefix("re:")), value))
            elif "*" in pattern:  # It also takes all that lies inside a module.
                either = "|".join(map(fnmatch.translate, (pattern, f"{pattern}.*")))
                self._expressions.append((re.compile(either), value))
            else:
                self._plain[pattern.strip(".")] = value

    def find(self, spellings: Iterable[str]) -> Iterator[_Value]:
        """The values of those that match one module by any of its names. Plain patterns come first."""
        names = list(spellings)
        if self._plain:
            yield from (self._plain[run] for name in names for run in _runs(name) if run in self._plain)
        yield from (value for expression, value in self._expressions if any(map(expression.match, names)))
