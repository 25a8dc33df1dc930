"""Dependencies that are optional, or slow to import."""

import importlib
import threading
from typing import Any

from shardwise.errors import MissingExtraError

_importing = threading.RLock()


def from_transformers(name: str) -> Any:
    """transformers replaces its own module while it is imported, which a second thread must not see half-way."""
    with _importing:
        return getattr(importlib.import_module("transformers"), name)


def require(module: str, name: str, extra: str, need: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f'{need} needs {name}; install it with pip install "shardwise[{extra}]"') from error


def require_torch(need: str) -> Any:
    return require("torch", "PyTorch", "torch", need)
