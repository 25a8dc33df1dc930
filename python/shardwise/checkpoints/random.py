"""Random weights of any size, for measuring speed without a download."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from shardwise import _core

# Rows are overlapping windows on one pool of numbers, so a model of any size needs a few megabytes of source.
# The engine stores each row separately, and reads as many bytes as it would for real weights.
_ROW_STRIDE = 37
_TENSOR_STRIDE = 1009
_DEVIATION = 0.02
_TABLE_PERIOD = 128  # Rows after which a table of n-grams repeats itself, or the pool would be gigabytes.
# Vectors that are nowhere near 0 in a trained model. A scan then forgets over some tens of tokens.
_CONSTANTS = {"scale": 1.0, "expert_scales": 1.0, "scan_norm": 1.0, "scan_skip": 1.0, "scan_step_bias": -4.0}


def _storage(values: np.ndarray, dtype: _core.DType) -> _core.Storage:
    values = values.astype(np.float32)
    if dtype == _core.DType.bfloat16:
        values = (values.view(np.uint32) >> 16).astype(np.uint16)
    return _core.Storage.borrow(values.astype(np.float16) if dtype == _core.DType.float16 else values)


def _constant(name: str, spec: _core.ModelSpec) -> float | None:
    role, parameter = name.split(".")[-2:]
    if role == "choice_bias":  # Scores lie close to 1 among the best experts, so any bias would choose for every token.
        return 0
    if role in _CONSTANTS or not role.endswith("norm") or parameter != "weight":
        return _CONSTANTS.get(role)
    return 1 - (spec.norm_offset if role != "final_norm" or spec.offsets_final_norm else 0)


def add_random_adapters(spec: _core.ModelSpec, ranks: Sequence[int]) -> None:
    """One of each rank, named "a0", "a1" and so on, on every module that can have one. `random_tensors` fills them."""
    modules = [name.removesuffix(".weight") for name in spec.required_tensors() if name.endswith(".weight")]
    spec.adapters = [
        _core.AdapterSpec(f"a{number}", dict.fromkeys(modules, _core.LowRankSpec(rank, 1)))
        for number, rank in enumerate(ranks)
    ]


def random_tensors(
    spec: _core.ModelSpec, dtype: _core.DType, shapes: dict[str, tuple[int, int]] | None = None
) -> dict[str, _core.TiledTensor]:
    """`shapes` is for a drafter, which has more tensors than the spec of its layers names."""
    shapes = shapes or spec.required_tensors() | spec.adapter_tensors()
    periods = {
        name: math.gcd(rows, _TABLE_PERIOD) if ".ngram_table." in name else rows for name, (rows, _) in shapes.items()
    }
    length = len(shapes) * _TENSOR_STRIDE + max(periods[name] * _ROW_STRIDE + size[1] for name, size in shapes.items())
    pool = _storage(np.random.default_rng(0).standard_normal(length, np.float32) * _DEVIATION, dtype)
    filled = functools.cache(lambda value, count: _storage(np.full(count, value), dtype))
    element_bytes = 4 if dtype == _core.DType.float32 else 2

    def view(index: int, name: str, outputs: int, inputs: int) -> _core.SourceTensor:
        if (value := _constant(name, spec)) is not None:
            return _core.SourceTensor(name, filled(value, outputs), dtype, 0, [outputs], [1])
        if ".token_experts." in name:
            ids = _storage(np.arange(outputs * inputs) % spec.moes[0].experts, _core.DType.float32)
            return _core.SourceTensor(name, ids, _core.DType.float32, 0, [outputs, inputs], [inputs, 1])
        shape, strides = [outputs // periods[name], periods[name], inputs], [0, _ROW_STRIDE if inputs > 1 else 1, 1]
        return _core.SourceTensor(name, pool, dtype, index * _TENSOR_STRIDE * element_bytes, shape, strides)

    views = {name: view(index, name, *size) for index, (name, size) in enumerate(shapes.items())}
    return {name: _core.TiledTensor([_core.Tile(whole)]) for name, whole in views.items()}
