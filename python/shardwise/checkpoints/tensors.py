"""Tensors as someone else stores them, and matrices inside them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from shardwise import _core
from shardwise.errors import CheckpointError

# By safetensors' names.
TYPES = {"F32": (_core.DType.float32, 4), "F16": (_core.DType.float16, 2), "BF16": (_core.DType.bfloat16, 2)}
TORCH_TYPE_NAMES = {
    "torch.float32": "F32",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.int8": "I8",
    "torch.uint8": "U8",
    "torch.int32": "I32",
    "torch.int64": "I64",
}
INTEGER_TYPES = {"I32": "<i4", "I64": "<i8"}
# With the types that only quantised checkpoints use.
ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "I32": 4, "I64": 8}


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class StoredTensor:
    name: str
    origin: str  # The file, or whatever else messages should name.
    storage: _core.Storage
    type_name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    offset: int = 0  # In bytes.

    def __str__(self) -> str:
        return f"tensor {self.name} in {self.origin}"

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return last + 1 if all(self.shape) else 0

    def element_type(self) -> tuple[_core.DType, int]:
        """The type and its bytes. Only tensors that are used need one that we know."""
        if self.type_name not in TYPES:
            raise CheckpointError(
                f"{self} has type {self.type_name}; use weights in {', '.join(TYPES)}, "
                "or the config that says how these are quantised"
            )
        return TYPES[self.type_name]

    def same_values(self, other: StoredTensor) -> bool:
        if (self.type_name, self.shape, self.strides) != (other.type_name, other.shape, other.strides):
            return False
        if self.storage is other.storage and self.offset == other.offset:
            return True
        size, chunk = self.span * self.element_type()[1], 1 << 22
        parts = ((done, min(chunk, size - done)) for done in range(0, size, chunk))
        return all(
            self.storage.read(self.offset + done, length) == other.storage.read(other.offset + done, length)
            for done, length in parts
        )

    def integers(self) -> npt.NDArray[np.int64]:
        """For a small tensor of ids."""
        if self.type_name not in INTEGER_TYPES:
            raise CheckpointError(f"{self} has type {self.type_name} where whole numbers belong; save the model again")
        dtype = np.dtype(INTEGER_TYPES[self.type_name])
        data, strides = (
            self.storage.read(self.offset, self.span * dtype.itemsize),
            np.multiply(self.strides, dtype.itemsize),
        )
        return np.ndarray(self.shape, dtype, data, strides=strides.tolist()).astype(np.int64)

    def matrix(
        self, *, transposed: bool = False, fixed: tuple[int, int] | None = None, unit_axes: Sequence[int] = ()
    ) -> View:
        """All of it, or all at one index of an axis if `fixed` names the two. A vector has one input."""
        axes = [pair for axis, pair in enumerate(zip(self.shape, self.strides, strict=True)) if axis not in unit_axes]
        first = 0
        if fixed is not None:
            axis, index = fixed
            if axis >= len(axes) or index >= self.shape[axis]:
                raise CheckpointError(f"{self} has shape {list(self.shape)}, which is too small; use another config")
            first = index * axes.pop(axis)[1]
        if len(axes) not in (1, 2):
            raise CheckpointError(f"{self} has shape {list(self.shape)}, and so is no weight; use another checkpoint")
        (outputs, output_stride), (inputs, input_stride) = [*(axes[::-1] if transposed else axes), (1, 1)][:2]
        return View(self, first, (1, outputs, inputs), (0, output_stride, input_stride))


@dataclass(frozen=True)
class View:
    """A matrix [outputs, inputs] inside a tensor. Its shape is [groups, outputs in a group, inputs]."""

    tensor: StoredTensor
    first: int  # In elements.
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[0] * self.shape[1], self.shape[2]

    def rows(self, first: int, count: int) -> View:
        return replace(self, first=self.first + first * self.strides[1], shape=(1, count, self.shape[2]))

    def columns(self, first: int, count: int) -> View:
        return replace(self, first=self.first + first * self.strides[2], shape=(*self.shape[:2], count))

    def flipped(self) -> View:
        """With each group transposed."""
        (groups, outputs, inputs), (group_stride, output_stride, input_stride) = self.shape, self.strides
        return replace(self, shape=(groups, inputs, outputs), strides=(group_stride, input_stride, output_stride))

    def unfused(self, part: int, shares: Sequence[int], *, unit: int | None = None, keeps_turns: bool = False) -> View:
        """One of several matrices whose rows take turns, each with its share of units; by default in a single turn."""
        outputs, inputs = self.size
        unit = unit or max(outputs // sum(shares), 1)
        turn = sum(shares) * unit
        if outputs % turn != 0:
            raise CheckpointError(
                f"{self.tensor} has {outputs} outputs where the config needs a multiple of {turn}; "
                "use the config that belongs to these weights"
            )
        _, stride, input_stride = self.strides
        shape, strides = (outputs // turn, shares[part] * unit, inputs), (turn * stride, stride, input_stride)
        # One group of rows that lie a turn apart is quicker to read than many groups.
        if shape[1] == 1 and not keeps_turns:
            shape, strides = (1, shape[0], inputs), (0, turn * stride, input_stride)
        return View(self.tensor, self.first + sum(shares[:part]) * unit * stride, shape, strides)

    def source(self) -> _core.SourceTensor:
        tensor = self.tensor
        dtype, element_bytes = tensor.element_type()
        offset = tensor.offset + self.first * element_bytes
        return _core.SourceTensor(tensor.name, tensor.storage, dtype, offset, self.shape, self.strides)

    def tile(self, output: int = 0, input: int = 0) -> _core.Tile:
        return _core.Tile(self.source(), output, input)


def join_ranks(views: list[View], size: tuple[int, int]) -> _core.TiledTensor:
    """A matrix from what each rank saved of it: all of it, or a run of its outputs, or a run of its inputs."""
    if views[0].size == size:
        return _core.TiledTensor([views[0].tile()])
    axis = 1 if all(view.size[0] == size[0] for view in views) else 0
    tiles, total = [], 0
    for view in views:
        if view.size[axis] > 0:
            tiles.append(view.tile(*((0, total) if axis else (total, 0))))
        total += view.size[axis]
    if total != size[axis] or any(view.size[1 - axis] != size[1 - axis] for view in views):
        sizes = ", ".join(f"{view.size[0]} x {view.size[1]}" for view in views)
        raise CheckpointError(
            f"{views[0].tensor} and its other shards have sizes {sizes}, which do not make the {size[0]} x {size[1]} "
            "that the config needs; use the config that belongs to these weights, and list every shard once"
        )
    return _core.TiledTensor(tiles)
