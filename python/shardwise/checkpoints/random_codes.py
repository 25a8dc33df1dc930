"""Random blocks of any size, for measuring the formats that the engine cannot round weights to."""

import numpy as np

from shardwise import _core
from shardwise._core import WeightFormat

# As in random.py, rows are overlapping windows on one pool.
_ROW_STRIDE = 3
_TENSOR_STRIDE = 11
_DEVIATION = 0.02  # Of the weights, roughly.

_E4M3 = np.array([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The deviation of the codes' values, as when a group's peak is the largest. A GPU's power depends on their bits.
_SPREADS = {
    WeightFormat.fp8: 150,
    WeightFormat.affine_int8: 42,
    WeightFormat.affine_int4: 2.5,
    WeightFormat.int4: 2.5,
    WeightFormat.nvfp4: 2.5,
    WeightFormat.mxfp4: 2.5,
}


def _codes(held: WeightFormat, values: np.ndarray) -> np.ndarray:
    """The bytes of each block's words."""
    bits = 8 if held in (WeightFormat.fp8, WeightFormat.affine_int8) else 4
    sign = 1 << (bits - 1)
    if held in (WeightFormat.fp8, WeightFormat.nvfp4, WeightFormat.mxfp4):
        sizes = _E4M3 if bits == 8 else _E2M1
        codes = np.searchsorted((sizes[1:] + sizes[:-1]) / 2, np.abs(values)) + sign * (values < 0)
    else:
        codes = np.rint(values).clip(1 - sign, sign - 1).astype(int) % (2 * sign)
    return np.asarray(codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2], np.uint8)


def _blocks(held: WeightFormat, count: int, random: np.random.Generator) -> np.ndarray:
    codes = _codes(held, random.standard_normal((count, 64), np.float32) * _SPREADS[held])
    # Block scales are near 2^-7, the deviation over the spread, or near 1 where a group scale follows.
    lowest, choices, shape, stored = {
        WeightFormat.int4: (0x3BE0, 64, 2, np.uint16),
        WeightFormat.nvfp4: (0x34, 8, 4, np.uint8),
        WeightFormat.mxfp4: (119, 2, 2, np.uint8),
    }.get(held, (0, 1, 0, np.uint8))
    scales = random.integers(lowest, lowest + choices, (count, shape)).astype(stored)
    return np.concatenate([codes, scales.view(np.uint8)], axis=1)


def _group_scales(held: WeightFormat, count: int, random: np.random.Generator) -> np.ndarray:
    scales = (random.uniform(0.8, 1.2, count) * _DEVIATION / _SPREADS[held]).astype(np.float32).view(np.uint32)
    if held in (WeightFormat.affine_int4, WeightFormat.affine_int8):
        low = 15 if held == WeightFormat.affine_int4 else 255
        scales = (scales >> 8 << 8) | (random.choice([-1, 0, 0, 0, 0, 0, 0, 1], count) & low).astype(np.uint32)
    return np.asarray(scales)


def random_codes(spec: _core.ModelSpec) -> dict[str, _core.TiledTensor]:
    """The blocks and group scales of the matrices that `spec.formats` quantises."""
    stored = spec.quantized_tensors() if spec.formats else {}
    random, tensors = np.random.default_rng(0), {}
    for held in sorted({held for held, _ in stored.values()} - {WeightFormat.dense}, key=str):
        sizes = {name: size for name, (own, size) in stored.items() if own == held}
        length = len(sizes) * _TENSOR_STRIDE + max(rows * _ROW_STRIDE + 2 * blocks for rows, blocks in sizes.values())
        blocks = _blocks(held, length, random)
        pool, scales = _core.Storage.borrow(blocks), _core.Storage.borrow(_group_scales(held, length, random))
        for index, (name, size) in enumerate(sizes.items()):
            first, strides = index * _TENSOR_STRIDE, [_ROW_STRIDE, 1]
            tensors[name] = _core.SourceTensor.of_blocks(name, pool, held, first * blocks.shape[1], size, strides)
            if (own := name.removesuffix("weight") + "scales") in stored:
                tensors[own] = _core.SourceTensor(own, scales, _core.DType.float32, 4 * first, stored[own][1], strides)
    return {name: _core.TiledTensor([_core.Tile(whole)]) for name, whole in tensors.items()}
