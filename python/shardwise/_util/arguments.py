"""Type checks for what crosses into C++, so that mistakes get our errors. The engine checks the ranges."""

import difflib
import inspect
import numbers
import operator
import os
import re
import reprlib
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, ConfigError, Error, InputError


def wrong_type(name: str, value: object, wanted: str) -> ArgumentError:
    return ArgumentError(f"{name}={reprlib.repr(value)} is a {type(value).__name__}; give {wanted}")


def warn(message: str) -> None:
    """Warns of an argument at the caller's own line, however deep inside the package it was read."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("shardwise."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def refuse_unknown(call: str, given: Iterable[str], known: Collection[str], renamed: Mapping[str, str]) -> None:
    """`renamed` has our names for other libraries' keywords. No value is shown, since one may be a secret."""
    for name in given:
        ours = renamed.get(name) or next(iter(difflib.get_close_matches(name, known, n=1, cutoff=0.75)), None)
        advice = f"use {ours}" if ours else f"leave it out. The options are {', '.join(known)}"
        raise ArgumentError(f"{name} is not an option of {call}; {advice}")


def integer(name: str, value: Any, *, bits: int = 32, error: type[Error] = InputError) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(name, value, "a whole number")
    if abs(int(value)) >= 2 ** (bits - 1):
        raise error(f"{name}={value} is out of range; give a number below 2**{bits - 1}")
    return operator.index(value)


def byte_count(name: str, value: Any) -> int:
    """A number of bytes, or text such as "24GB" or "1.5GiB"."""
    if isinstance(value, str):
        found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", value.strip().lower())
        size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else 0
    else:
        size = integer(name, value, bits=64, error=ConfigError)
    if not 1 <= size < 2**63:
        raise ConfigError(f"{name}={reprlib.repr(value)} is no size; give one such as 24GB or 80GiB")
    return round(size)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, value, "a number")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "text")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} holds {value[error.start]!r} at index {error.start}, which is no character; give valid UTF-8"
        ) from None
    return value


def folder(name: str, value: Any) -> Path:
    """A folder to write to."""
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, value, "a path")
    if not os.fspath(value) or "\0" in str(value):
        raise ConfigError(f"{name}={value!r} names no folder; give a path")
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 - Path.expanduser raises on unknown users


def plain(value: Any) -> Any:
    """NumPy arrays and PyTorch tensors as lists; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def integers(name: str, values: Any) -> list[int]:
    values = plain(values)
    if not isinstance(values, list | tuple | range):
        raise wrong_type(name, values, "a list of whole numbers")
    # Prompts are long, and nearly always plain lists of small numbers.
    if set(map(type, values)) == {int} and min(values) > -(2**31) and max(values) < 2**31:
        return list(values)
    return [integer(f"{name}[{index}]", plain(value)) for index, value in enumerate(values)]
