"""Optional dependencies."""

from typing import Any

from shardwise.errors import MissingExtraError


def require_torch(need: str) -> Any:
    try:
        import torch
    except ImportError as error:
        raise MissingExtraError(f'{need} needs PyTorch; install it with pip install "shardwise[torch]"') from error
    return torch
