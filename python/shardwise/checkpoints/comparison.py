"""Whether two files hold the same weights, perhaps in different types."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shardwise import _core
from shardwise.checkpoints.tensors import TYPES, StoredTensor

_BAND_VALUES = 1 << 20
_SAMPLE_VALUES = 1 << 14  # Of one tensor.
_ALL_SAMPLES_VALUES = 1 << 22
_TABLE_SAMPLES = 8  # Training may change only some rows of a table. It changes all of any other matrix.
_ROUNDING = {_core.DType.float16: 2.0**-11, _core.DType.bfloat16: 2.0**-8}  # Relative.
_SMALLEST_FLOAT16 = 2.0**-24


@dataclass(frozen=True)
class Matrix:
    tensor: _core.TiledTensor
    size: tuple[int, int]

    def rows(self, first: int, count: int) -> np.ndarray:
        values = np.empty((min(count, self.size[0] - first), self.size[1]), np.float32)
        self.tensor.read_rows(self.size[0], first, values)
        return values


def matrices_of(stored: Mapping[str, StoredTensor]) -> dict[str, Matrix]:
    """Those that can be weights."""
    weights = {name: t for name, t in stored.items() if t.type_name in TYPES and len(t.shape) in (1, 2) and t.span}
    return {name: Matrix(_core.TiledTensor([t.matrix().tile()]), t.matrix().size) for name, t in weights.items()}


def is_table(name: str) -> bool:
    return "layers." not in name


def _bands(name: str, size: tuple[int, int], sample_values: int | None) -> Iterator[tuple[int, int]]:
    outputs, inputs = size
    count = max((sample_values or _BAND_VALUES) // inputs, 1)
    if sample_values is None:
        return ((first, count) for first in range(0, outputs, count))
    places = 1 if not is_table(name) or outputs <= count else _TABLE_SAMPLES
    count = -(-count // places)
    firsts = np.linspace(max(outputs - count, 0), 0, places, dtype=int)
    return ((first, count) for first in set(firsts.tolist()))


def same_bands(one: Matrix, other: Matrix, bands: Iterable[tuple[int, int]]) -> bool:
    """Within the rounding between their types. A band is its first row and its number of rows."""
    if one.size != other.size:
        return False
    types = {one.tensor.dtype, other.tensor.dtype}
    rounding = sum(share for dtype, share in _ROUNDING.items() if dtype in types) if len(types) > 1 else 0
    bounds = {"rtol": 1.01 * rounding, "atol": _SMALLEST_FLOAT16 if rounding else 0}
    return all(np.allclose(one.rows(*band), other.rows(*band), equal_nan=True, **bounds) for band in bands)


def first_difference(
    one: Mapping[str, Matrix], other: Mapping[str, Matrix], in_full: Callable[[str], bool]
) -> str | None:
    """The name of a matrix that both have, and that differs by more than the rounding between their types.

    Those that `in_full` does not pick by name are only sampled.
    """
    sample = min(_SAMPLE_VALUES, _ALL_SAMPLES_VALUES // max(len(one), 1) + 1)
    for name in (name for name in one if name in other):
        if not same_bands(one[name], other[name], _bands(name, one[name].size, None if in_full(name) else sample)):
            return name
    return None
