"""Arguments with an entry for each prompt, which may be any iterable, and errors that name a prompt's index."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from shardwise import errors
from shardwise._util import arguments

_END = object()


def is_column(value: Any) -> bool:
    """Text, dicts, sets and tables can be iterated too, but give no entries in the caller's order."""
    if isinstance(value, str | bytes | bytearray | Mapping | set | frozenset) or hasattr(value, "columns"):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0


def peek(column: Iterable[Any]) -> tuple[list[Any], Iterable[Any]]:
    """The first entry if there is one, and the whole column, even if that can be iterated only once."""
    entries = iter(column)
    first = list(itertools.islice(entries, 1))
    return first, column if entries is not column and isinstance(column, Sized) else itertools.chain(first, entries)


def listed(value: Any) -> Any:
    """A column as a list; anything else as it is."""
    value = arguments.plain(value)
    return list(value) if is_column(value) and not isinstance(value, list | tuple | range) else value


def length(column: Iterable[Any]) -> int | None:
    return len(column) if isinstance(column, Sized) else None


def rows(prompts: Iterable[Any], others: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Each prompt with its entry of every other column, by name. A column that is None has None for each."""
    total = length(prompts)
    for name, column in others.items():
        if column is not None and not is_column(column):
            raise arguments.wrong_type(name, column, "a list with an entry for each prompt")
        if column is not None and total is not None and length(column) not in (None, total):
            raise errors.InputError(f"{name} has {length(column)} rows for {total} prompts; give one for each")
    entries = {name: iter(column) for name, column in others.items() if column is not None}
    count = 0
    for count, prompt in enumerate(prompts, 1):
        row = {name: next(entries[name], _END) if name in entries else None for name in others}
        for name in (name for name, entry in row.items() if entry is _END):
            raise errors.InputError(f"{name} has no row for prompt {count - 1}; give one for each")
        yield prompt, *row.values()
    for name in (name for name, rest in entries.items() if next(rest, _END) is not _END):
        raise errors.InputError(f"{name} has more rows than the {count} prompts; give one for each")


@contextlib.contextmanager
def naming(index: int | None) -> Iterator[None]:
    """Puts a prompt's index before an error's message. None is a lone prompt, which needs no name."""
    try:
        yield
    except (errors.StateError, errors.RankTimeoutError):  # The model has failed, whichever prompt ran.
        raise
    except errors.Error as error:
        if index is None:
            raise
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        raise kind(f"prompt {index}: {error}") from error.__cause__
