"""Where each method keeps one matrix's codes, scales and zero points."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardwise import _core
from shardwise._core import Packing, ScaleType, WeightFormat
from shardwise.checkpoints.quantized.scheme import Method, Scheme
from shardwise.checkpoints.tensors import ELEMENT_BYTES, TYPES, StoredTensor, dense_strides
from shardwise.errors import CheckpointError

_ADVICE = "use the config that belongs to these weights"
_FLOAT_SCALES = {name: ScaleType[name] for name in TYPES}
_E8M0_SCALES = {"F8_E8M0": ScaleType.E8M0, "U8": ScaleType.E8M0}
_TRANSPOSED_PACKINGS = {Method.AWQ: Packing.AWQ, Method.GPTQ: Packing.GPTQ, Method.GPTQ_V2: Packing.WORDS}


def _ceil(count: int, each: int) -> int:
    return -(-count // each)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass(frozen=True)
class Place:
    """One matrix of a checkpoint."""

    module: str  # As the checkpoint calls it.
    outputs: int
    inputs: int
    transposed: bool  # Whether an unquantised weight would be stored so.
    experts: int = 0  # That its tensors hold, if they are stacked.
    expert: int = 0
    half: int | None = None  # Of stacked gates and up projections, the one whose rows are wanted.


def part_name(module: str, part: str, *, stacked: bool) -> str:
    if not stacked:
        return f"{module}.{part}"
    return module if part == "weight" else f"{module}_{part}"


def find_codes(module: str, stored: Mapping[str, StoredTensor], *, stacked: bool) -> StoredTensor | None:
    """The tensor which shows that a module is quantised."""
    for part in ("weight_packed", "qweight", "blocks", "weight"):
        tensor = stored.get(part_name(module, part, stacked=stacked))
        if tensor and (part != "weight" or tensor.type_name not in TYPES):
            return tensor
    return None


class Parts:
    """Holds a matrix's tensors to its scheme. `used` collects their names."""

    def __init__(self, place: Place, scheme: Scheme, stored: Mapping[str, StoredTensor], used: set[str]) -> None:
        self._place, self._scheme, self._stored, self._used = place, scheme, stored, used
        self._scale_outputs = min(scheme.scale_outputs or place.outputs, place.outputs)
        self._scale_inputs = scheme.scale_inputs or place.inputs
        self._scale_shape = _ceil(place.outputs, self._scale_outputs), _ceil(place.inputs, self._scale_inputs)

    def _name(self, part: str) -> str:
        return part_name(self._place.module, part, stacked=self._place.experts > 0)

    def _has(self, part: str) -> bool:
        return self._name(part) in self._stored

    def _take(self, parts: str, types: Collection[str]) -> StoredTensor:
        """The first of the `parts` that is there."""
        names = [self._name(part) for part in parts.split()]
        needs = f"the config's {self._scheme.method.value} scheme needs"
        if not (tensor := next((self._stored[name] for name in names if name in self._stored), None)):
            raise CheckpointError(f"there is no tensor {names[0]}, which {needs}; {_ADVICE}, and all of their files")
        if tensor.type_name not in types:
            raise CheckpointError(f"{tensor} has type {tensor.type_name} where {needs} {' or '.join(types)}; {_ADVICE}")
        axes = zip(tensor.shape, tensor.strides, dense_strides(tensor.shape), strict=True)
        if any(size > 1 and stride != dense for size, stride, dense in axes):
            raise CheckpointError(f"{tensor} is not contiguous; save the model as safetensors")
        self._used.add(tensor.name)
        return tensor

    def _start(self, tensor: StoredTensor, shape: tuple[int, ...]) -> int:
        """The offset of this matrix's values.

        Stacked experts may share a lone value, or have one each for the gate and for the up projection.
        """
        place = self._place
        whole = ([place.experts] if place.experts else []) + list(shape)
        if math.prod(tensor.shape) == math.prod(shape) == 1:
            return tensor.offset
        if (
            math.prod(shape) == 1
            and place.half is not None
            and _squeezed(tensor.shape) == _squeezed((place.experts, 2))
        ):
            return tensor.offset + (2 * place.expert + place.half) * ELEMENT_BYTES[tensor.type_name]
        if _squeezed(tensor.shape) != _squeezed(whole):
            raise CheckpointError(f"{tensor} has shape {list(tensor.shape)} where the config needs {whole}; {_ADVICE}")
        return tensor.offset + place.expert * math.prod(shape) * ELEMENT_BYTES[tensor.type_name]

    def _grid(self, tensor: StoredTensor, size: tuple[int, int], transposed: bool, *stored_shape: int) -> _core.Grid:
        start = self._start(tensor, stored_shape or (size[::-1] if transposed else size))
        return _core.Grid(tensor.name, tensor.storage, start, ELEMENT_BYTES[tensor.type_name], *size, transposed)

    def _values(self, part: str, count: int, types: Mapping[str, str]) -> tuple[StoredTensor, np.ndarray]:
        tensor = self._take(part, types)
        data = tensor.storage.read(self._start(tensor, (count,)), count * ELEMENT_BYTES[tensor.type_name])
        return tensor, np.frombuffer(data, types[tensor.type_name])

    def _check_group_order(self, part: str) -> None:
        if self._has(part):
            tensor, groups = self._values(part, self._place.inputs, {"I32": "<i4", "I64": "<i8"})
            if (groups != np.arange(len(groups)) // self._scale_inputs).any():
                raise CheckpointError(
                    f"{tensor} scatters each group over the inputs (desc_act, or actorder=group), which shardwise does "
                    "not implement; use a checkpoint without act-order"
                )

    def _check_stated_shape(self) -> None:
        if self._has("weight_shape"):
            tensor, shape = self._values("weight_shape", 2, {"I32": "<i4", "I64": "<i8"})
            if shape.tolist() != (needed := [self._place.outputs, self._place.inputs]):
                raise CheckpointError(f"{tensor} says {shape.tolist()} where the config needs {needed}; {_ADVICE}")

    def _factor(self) -> float:
        if self._scheme.codes != WeightFormat.nvfp4:
            return 1
        divides = self._scheme.method is Method.COMPRESSED_TENSORS
        tensor, (value,) = self._values("weight_global_scale" if divides else "weight_scale_2", 1, {"F32": "<f4"})
        with np.errstate(all="ignore"):
            factor = float(np.float32(1) / value if divides else value)
        if not 0 <= factor < math.inf:
            raise CheckpointError(f"{tensor} is {value}, which can be no scale; download it again")
        return factor

    def _codes_along_inputs(self, part: str, type_name: str, transposed: bool) -> _core.Grid:
        each = 8 * ELEMENT_BYTES[type_name] // self._scheme.bits
        size = self._place.outputs, _ceil(self._place.inputs, each)
        return self._grid(self._take(part, [type_name]), size, transposed)

    def _zero_words(self, part: str, transposed: bool) -> _core.Grid:
        size = _ceil(self._scale_shape[0], 32 // self._scheme.bits), self._scale_shape[1]
        return self._grid(self._take(part, ["I32"]), size, transposed)

    def _compressed_integers(self) -> tuple[Packing, _core.Grid, _core.Grid | None]:
        self._check_group_order("weight_g_idx")
        has_zeros = not self._scheme.symmetric or self._has("weight_zero_point")
        if self._scheme.bits == 4 or self._has("weight_packed"):
            self._check_stated_shape()
            codes = self._codes_along_inputs("weight_packed", "I32", False)
            return Packing.WORDS, codes, self._zero_words("weight_zero_point", False) if has_zeros else None
        codes = self._codes_along_inputs("weight", "I8", self._place.transposed)
        zeros = self._take("weight_zero_point", ["I8"]) if has_zeros else None
        return Packing.BYTES, codes, self._grid(zeros, self._scale_shape, self._place.transposed) if zeros else None

    def _codes_and_zeros(self) -> tuple[Packing, _core.Grid, _core.Grid | None]:
        place, method = self._place, self._scheme.method
        if method is Method.AWQ:
            codes = self._grid(self._take("qweight", ["I32"]), (_ceil(place.outputs, 8), place.inputs), True)
            return Packing.AWQ, codes, self._zero_words("qzeros", True)
        if method in _TRANSPOSED_PACKINGS:
            self._check_group_order("g_idx")
            codes = self._codes_along_inputs("qweight", "I32", True)
            return _TRANSPOSED_PACKINGS[method], codes, self._zero_words("qzeros", True)
        if method is Method.GPT_OSS:
            size = place.outputs, 16 * self._scale_shape[1]
            return Packing.BYTES, self._grid(self._take("blocks", ["U8"]), size, False, *self._scale_shape, 16), None
        if self._scheme.codes == WeightFormat.fp8:
            return Packing.BYTES, self._codes_along_inputs("weight", "F8_E4M3", place.transposed), None
        if self._scheme.codes in (WeightFormat.nvfp4, WeightFormat.mxfp4):
            part = "weight_packed" if method is Method.COMPRESSED_TENSORS else "weight"
            type_name = "I8" if method is Method.FP8 else "U8"
            return Packing.BYTES, self._codes_along_inputs(part, type_name, place.transposed), None
        return self._compressed_integers()

    def _scale_types(self) -> dict[str, ScaleType]:
        if self._scheme.codes == WeightFormat.nvfp4:
            return {"F8_E4M3": ScaleType.E4M3}
        if self._scheme.codes == WeightFormat.mxfp4:
            return _E8M0_SCALES
        return _FLOAT_SCALES | (_E8M0_SCALES if self._scheme.byte_scales else {})

    def open(self) -> tuple[StoredTensor, _core.MatrixFormat]:
        """The matrix as a float32 tensor [outputs, inputs] that is never held, and the format that takes its codes."""
        place, scheme, types = self._place, self._scheme, self._scale_types()
        packing, codes, zeros = self._codes_and_zeros()
        if scheme.method in _TRANSPOSED_PACKINGS or scheme.method is Method.GPT_OSS:
            scales, transposed = self._take("scales", types), scheme.method is not Method.GPT_OSS
        else:
            parts = "weight_scale_inv scale_inv weight_scale scale" if scheme.method is Method.FP8 else "weight_scale"
            scales, transposed = self._take(parts, types), place.transposed and packing is Packing.BYTES
        held = scheme.matrix_format(place.inputs, has_bfloat16_scales=scales.type_name == "BF16")
        layout = _core.PackedLayout(
            format=held.codes,
            outputs=place.outputs,
            inputs=place.inputs,
            packing=packing,
            codes=codes,
            scales=self._grid(scales, self._scale_shape, transposed),
            zeros=zeros,
            scale_type=types[scales.type_name],
            scale_outputs=self._scale_outputs,
            scale_inputs=self._scale_inputs,
            symmetric=scheme.symmetric,
            factor=self._factor(),
        )
        shape = place.outputs, place.inputs
        return StoredTensor(
            self._name("weight"), scales.origin, layout.open(), "F32", shape, dense_strides(shape)
        ), held
