"""The rounding of `kv_cache_dtype="fp8"`, in PyTorch."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers

_LARGEST_CODE = 448


def round_heads(states: torch.Tensor) -> torch.Tensor:
    """E4M3 codes, times a power of two for each row that brings its largest element to between 128 and 256."""
    wide = states.float()
    largest = wide.abs().amax(-1, keepdim=True)
    scale = torch.exp2((torch.frexp(largest).exponent - 8).clamp(-15, 7).float())
    codes = (wide / scale).clamp(-_LARGEST_CODE, _LARGEST_CODE).to(torch.float8_e4m3fn).float()
    return (codes * scale).where(largest.isfinite(), torch.nan).to(states.dtype)


@contextlib.contextmanager
def rounding_caches() -> Iterator[None]:
    """Meanwhile every cache of transformers rounds what it is given, and attention sees the result."""
    update = transformers.Cache.update

    def rounded(cache: Any, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return update(cache, round_heads(keys), round_heads(values), *args, **kwargs)

    with mock.patch.object(transformers.Cache, "update", rounded):
        yield
