"""Describes a checkpoint's tensors as the canonical matrices [outputs, inputs] that the engine loads."""

import functools
import os
import warnings
from collections.abc import Mapping

from shardwise import _core
from shardwise.checkpoints.safetensors import StoredTensor
from shardwise.errors import CheckpointError
from shardwise.families.family import Family, Fusion, Module

_FUSED = ("query", "key", "value")
_MASK_BUFFERS = (
    ".attn.bias",
    ".attention.bias",
)  # Older checkpoints store the causal mask under these names.


class _Lookup:
    """Finds canonical tensors, such as "layers.3.query.bias", in one checkpoint."""

    def __init__(self, family: Family, stored: Mapping[str, StoredTensor]) -> None:
        self._family = family
        self._stored = stored

    def module(self, canonical: str) -> Module:
        role = canonical.split(".")[-2]
        modules = self._family.modules
        module = modules["qkv"] if role in _FUSED and "qkv" in modules else modules[role]
        return Module(module) if isinstance(module, str) else module

    def names(self, canonical: str) -> list[str]:
        *layer, _, parameter = canonical.split(".")
        module = self.module(canonical)
        names = [f"{name.format(*layer[1:])}.{parameter}" for name in (module.name, *module.also_named)]
        return [prefix + name for name in names for prefix in ("", self._family.prefix)]

    def find(self, canonical: str) -> StoredTensor | None:
        return next((self._stored[name] for name in self.names(canonical) if name in self._stored), None)


def _view(
    canonical: str, size: tuple[int, int], module: Module, tensor: StoredTensor, heads: int
) -> tuple[int, list[int], list[int]]:
    """The first element, shape and strides of a canonical tensor inside a stored one."""
    outputs, inputs = size
    role, parameter = canonical.split(".")[-2:]
    rows = (3 * outputs if module.fusion else outputs) + module.skipped_rows
    if parameter == "bias" or role.endswith("norm"):
        expected, (row_stride, input_stride) = [rows], (1, 1)
    elif module.transposed:
        expected, (row_stride, input_stride) = [inputs, rows], (1, rows)
    else:
        expected, (row_stride, input_stride) = [rows, inputs], (inputs, 1)
    if list(tensor.shape) != expected:
        raise CheckpointError(
            f"tensor {tensor.name} in {tensor.path} has shape {list(tensor.shape)} where the config needs "
            f"{expected}; use the config that belongs to these weights"
        )
    groups = heads if module.fusion is Fusion.BY_HEAD else 1
    group_rows = outputs // groups
    first_row = module.skipped_rows + (_FUSED.index(role) * group_rows if module.fusion else 0)
    return (
        first_row * row_stride,
        [groups, group_rows, inputs],
        [rows // groups * row_stride, row_stride, input_stride],
    )


def canonical_tensors(
    family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]
) -> dict[str, _core.SourceTensor]:
    """A view of every tensor that `spec` needs. Unties the spec's head if the checkpoint has another of its own."""
    lookup = _Lookup(family, stored)
    tokens, head = lookup.find("tokens.weight"), lookup.find("head.weight")
    if spec.tied_head and tokens and head and not head.same_values(tokens):
        warnings.warn(f"the config ties {head.name} to {tokens.name}, but they differ; using both", stacklevel=4)
        spec.tied_head = False

    open_file = functools.cache(_core.Storage.open_file)
    views, used = {}, {head.name} if head else set()
    for canonical, size in spec.required_tensors().items():
        tensor = lookup.find(canonical) or (head if canonical == "tokens.weight" and spec.tied_head else None)
        if tensor is None:
            raise CheckpointError(
                f"the checkpoint has no tensor {lookup.names(canonical)[0]} (with or without the prefix "
                f'"{family.prefix}"); use the config that belongs to these weights, or download them again'
            )
        first, shape, strides = _view(canonical, size, lookup.module(canonical), tensor, spec.heads)
        dtype, element_bytes = tensor.element_type()
        storage = open_file(os.fsencode(tensor.path))
        views[canonical] = _core.SourceTensor(
            tensor.name, storage, dtype, tensor.offset + first * element_bytes, shape, strides
        )
        used.add(tensor.name)

    unused = [name for name in stored.keys() - used if name.endswith((".weight", ".bias"))]
    if unused := sorted(name for name in unused if not name.endswith(_MASK_BUFFERS)):
        warnings.warn(f"the config has no use for {len(unused)} tensors, such as {unused[0]}", stacklevel=4)
    return views
