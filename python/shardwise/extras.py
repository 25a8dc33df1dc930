"""Optional dependencies."""

import importlib
from typing import Any

from shardwise.errors import MissingExtraError


def require(module: str, name: str, extra: str, need: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f'{need} needs {name}; install it with pip install "shardwise[{extra}]"') from error


def require_torch(need: str) -> Any:
    return require("torch", "PyTorch", "torch", need)
