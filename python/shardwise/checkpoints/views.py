"""Finds the canonical matrices [outputs, inputs] that the engine loads among tensors with Hugging Face names."""

import warnings
from collections.abc import Iterable, Mapping

from shardwise import _core
from shardwise.checkpoints.tensors import StoredTensor, View
from shardwise.errors import CheckpointError
from shardwise.families.family import Family, Fusion, Module

Tensors = dict[str, _core.TiledTensor]  # By canonical name.

FUSED = ("query", "key", "value")
_MASK_BUFFERS = (".attn.bias", ".attention.bias")  # Older checkpoints store the causal mask under these names.


class Lookup:
    """Finds canonical tensors, such as "layers.3.query.bias", in one checkpoint."""

    def __init__(self, family: Family, stored: Mapping[str, StoredTensor]) -> None:
        self._family = family
        self._stored = stored

    def module(self, canonical: str) -> Module:
        role = canonical.split(".")[-2]
        modules = self._family.modules
        module = modules["qkv"] if role in FUSED and "qkv" in modules else modules[role]
        return Module(module) if isinstance(module, str) else module

    def names(self, canonical: str) -> list[str]:
        *layer, _, parameter = canonical.split(".")
        module = self.module(canonical)
        return [f"{name.format(*layer[1:])}.{parameter}" for name in (module.name, *module.also_named)]

    def find(self, names: Iterable[str]) -> StoredTensor | None:
        prefixed = (prefix + name for name in names for prefix in ("", self._family.prefix))
        return next((self._stored[name] for name in prefixed if name in self._stored), None)

    def require(self, names: list[str]) -> StoredTensor:
        if tensor := self.find(names):
            return tensor
        origins = list(dict.fromkeys(tensor.origin for tensor in self._stored.values())) or ["the checkpoint"]
        where = origins[0] + (f" and {len(origins) - 1} more files" if len(origins) > 1 else "")
        raise CheckpointError(
            f'there is no tensor {names[0]} (with or without the prefix "{self._family.prefix}") in {where}; '
            "use the config that belongs to these weights, and all of their files"
        )

    def view(self, canonical: str, tensor: StoredTensor, head_dim: int) -> View:
        """The part of `tensor` that is canonical. It may be one rank's shard."""
        module = self.module(canonical)
        view = tensor.matrix(transposed=module.transposed)
        view = view.rows(module.skipped_rows, view.size[0] - module.skipped_rows)
        if module.fusion is None:
            return view
        part = FUSED.index(canonical.split(".")[-2])
        return view.unfused(part, 3, run=head_dim if module.fusion is Fusion.BY_HEAD else None)


def _check_shape(canonical: str, size: tuple[int, int], module: Module, tensor: StoredTensor) -> None:
    outputs, inputs = size
    rows = (3 * outputs if module.fusion else outputs) + module.skipped_rows
    is_vector = canonical.endswith((".bias", "norm.weight"))
    expected = [rows] if is_vector else [inputs, rows] if module.transposed else [rows, inputs]
    if list(tensor.shape) != expected:
        raise CheckpointError(
            f"{tensor} has shape {list(tensor.shape)} where the config needs {expected}; "
            "use the config that belongs to these weights"
        )


def canonical_views(family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]) -> dict[str, View]:
    """A view of every tensor that `spec` needs."""
    lookup = Lookup(family, stored)
    views = {}
    for canonical, size in spec.required_tensors().items():
        tied = lookup.names("head.weight") if canonical == "tokens.weight" and spec.tied_head else []
        tensor = lookup.require(lookup.names(canonical) + tied)
        _check_shape(canonical, size, lookup.module(canonical), tensor)
        views[canonical] = lookup.view(canonical, tensor, spec.head_dim)
    return views


def warn_of_unused(names: Iterable[str]) -> None:
    unused = sorted(name for name in names if name.endswith((".weight", ".bias")) and not name.endswith(_MASK_BUFFERS))
    if unused:
        warnings.warn(f"the config has no use for {len(unused)} tensors, such as {unused[0]}", stacklevel=2)


def whole_tensors(views: Mapping[str, View]) -> Tensors:
    return {canonical: _core.TiledTensor([view.tile()]) for canonical, view in views.items()}


def canonical_tensors(family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]) -> Tensors:
    """For a checkpoint of whole tensors. Unties the spec's head if the checkpoint has another of its own."""
    lookup = Lookup(family, stored)
    tokens, head = (lookup.find(lookup.names(name)) for name in ("tokens.weight", "head.weight"))
    if spec.tied_head and tokens and head and not head.same_values(tokens):
        warnings.warn(f"the config ties {head.name} to {tokens.name}, but they differ; using both", stacklevel=2)
        spec.tied_head = False
    views = canonical_views(family, spec, stored)
    warn_of_unused(stored.keys() - {view.tensor.name for view in views.values()} - {head and head.name})
    return whole_tensors(views)
