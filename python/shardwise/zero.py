"""DeepSpeed's zero module, for scripts that build or edit a model before `initialize`. Weights are always whole."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from shardwise.compat.replicas import copy_from_rank


class Init(contextlib.nullcontext[None]):
    """A model built inside it is an ordinary one. `initialize` then casts it, and gives every rank rank 0's weights."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class GatheredParameters:
    """On leaving it, every rank has the values that `modifier_rank` gave to `params`."""

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor],
        modifier_rank: int | None = None,
        fwd_module: Any = None,
        enabled: bool = True,
    ) -> None:
        self._source = modifier_rank if enabled else None
        self._tensors = [] if self._source is None else [params] if torch.is_tensor(params) else list(params)

    def __enter__(self) -> None:
        return None

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and self._source is not None:
            copy_from_rank(self._source, self._tensors)
