"""Builds a model as transformers would from a config, without any memory for its matrices."""

from typing import Any

import numpy as np
import torch

from shardwise.compat.on_device import OnDevice

_MATRIX_VALUES = 1 << 16


def _is_matrix(args: Any, kwargs: Any) -> bool:
    """Some families start routers and stacks of experts as zeros, which would take gigabytes."""
    blank = torch.empty(*args, **kwargs | {"device": "meta"})
    return bool(blank.is_floating_point() and blank.ndim > 1 and blank.numel() >= _MATRIX_VALUES)


class _WithoutMatrices(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Matrices start as torch.empty, and go to the meta device. Buffers are computed, and so keep their values."""

    def __init__(self) -> None:
        super().__init__()
        self._masks: list[torch.Tensor] = []

    def _shared(self, mask: torch.Tensor) -> torch.Tensor:
        """Older families keep the same mask of several megabytes in every layer."""
        for earlier in self._masks:
            if np.array_equal(earlier.numpy(), mask.numpy()):
                return earlier
        self._masks.append(mask)
        return mask

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty or (function in (torch.zeros, torch.randn) and _is_matrix(args, kwargs)):
            return function(*args, **kwargs | {"device": "meta"})
        name, target = getattr(function, "__name__", ""), args[0] if args else kwargs.get("tensor")
        if name in ("normal_", "uniform_", "kaiming_uniform_") and target.is_meta:  # They are slow even there.
            return target
        result = function(*args, **kwargs)
        is_mask = function in (torch.tril, torch.bitwise_xor) and result.dtype == torch.bool
        return self._shared(result) if is_mask else result


def build_stock(kind: type, config: Any, dtype: torch.dtype) -> Any:
    """It keeps `config`, and may change it."""
    with torch.random.fork_rng(devices=[]), OnDevice(dtype, "cpu"), _WithoutMatrices():
        return kind(config).eval()
