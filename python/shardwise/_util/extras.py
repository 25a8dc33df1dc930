"""Dependencies that are optional, or slow to import."""

import importlib
import sys
import threading
from typing import Any

from shardwise.errors import MissingExtraError

_importing = threading.RLock()
_hidden: set[str] = set()


def from_transformers(name: str) -> Any:
    """transformers replaces its own module while it is imported, which a second thread must not see half-way."""
    with _importing:
        return getattr(importlib.import_module("transformers"), name)


def hide_torch() -> None:
    """Until it is required. transformers would import it, for seconds, only to read a config or a tokenizer.

    transformers then goes without it for good, so this is only for processes that are wholly ours.
    """
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        _hidden.add("torch")


def reveal(module: str) -> None:
    """Undoes the hiding of a module, without importing it."""
    with _importing:
        if module in _hidden:
            _hidden.remove(module)
            del sys.modules[module]


def require(module: str, name: str, extra: str, need: str) -> Any:
    reveal(module)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f'{need} needs {name}; install it with pip install "shardwise[{extra}]"') from error


def require_torch(need: str) -> Any:
    return require("torch", "PyTorch", "torch", need)
