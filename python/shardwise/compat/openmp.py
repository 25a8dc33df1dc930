"""PyTorch's OpenMP threads spin for milliseconds after each operation, on the cores that the CPU engine needs."""

import ctypes

import torch

_SOFT_PAUSE = 1
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)  # Some builds have no OpenMP.


def rest_pytorchs_threads() -> None:
    """Those that work for the calling thread. They come back for its next parallel operation."""
    if _pause is not None:
        _pause(_SOFT_PAUSE)
