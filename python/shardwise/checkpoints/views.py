"""Finds the canonical matrices [outputs, inputs] that the engine loads among tensors with Hugging Face names."""

import warnings
from collections.abc import Iterable, Mapping

from shardwise import _core
from shardwise.checkpoints.tensors import StoredTensor, View
from shardwise.errors import CheckpointError
from shardwise.families.family import Family, Fusion, Module

Tensors = dict[str, _core.TiledTensor]  # By canonical name.

FUSED = ("query", "key", "value")
_GATED = ("gate", "up")
_MASK_BUFFERS = (".attn.bias", ".attention.bias")  # Older checkpoints store the causal mask under these names.
_OLD_NORM_NAMES = {"weight": "gamma", "bias": "beta"}


def _parse(canonical: str) -> tuple[str, list[str], str]:
    """The role, the numbers of the layer and the expert if it has any, and "weight" or "bias"."""
    *path, parameter = canonical.split(".")
    return ".".join(path[2::2] or path), path[1::2], parameter


class Lookup:
    """Finds canonical tensors, such as "layers.3.query.bias", in one checkpoint."""

    def __init__(self, family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]) -> None:
        self._family = family
        self._spec = spec
        self._stored = stored

    def _modules(self, canonical: str) -> dict[str, Module]:
        """By the names that the tensor may have."""
        (role, numbers, parameter), listed = _parse(canonical), self._family.modules
        fused = "qkv" if role in FUSED else "gate_up" if role in _GATED else role
        entry, modules = listed.get(fused, listed.get(role, ())), {}
        for alternative in entry if isinstance(entry, tuple) else (entry,):
            module = Module(alternative) if isinstance(alternative, str) else alternative
            name = module.name.format(*numbers)
            modules[name if module.all_experts else f"{name}.{parameter}"] = module
            if name.endswith("LayerNorm"):
                modules[f"{name}.{_OLD_NORM_NAMES[parameter]}"] = module
        return modules

    def _module(self, canonical: str, tensor: StoredTensor) -> Module:
        modules = self._modules(canonical)
        return modules.get(tensor.name.removeprefix(self._family.prefix), next(iter(modules.values())))

    def names(self, canonical: str) -> list[str]:
        return list(self._modules(canonical))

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

    def _share(self, canonical: str, fusion: Fusion | None) -> tuple[int, tuple[int, ...]]:
        """Which part of a fused matrix it is, and the relative sizes of all."""
        role = canonical.split(".")[-2]
        if fusion is None:
            return 0, (1,)
        if role in _GATED:
            return _GATED.index(role), (1, 1)
        order = ("query", "value", "key") if fusion is Fusion.IN_QUARTERS else FUSED
        return order.index(role), (self._spec.heads // self._spec.kv_heads, 1, 1)

    def view(self, canonical: str, tensor: StoredTensor) -> View:
        """The part of `tensor` that is canonical. It may be one rank's shard."""
        module = self._module(canonical, tensor)
        if module.all_experts:
            view = tensor.matrix_of(int(_parse(canonical)[1][1]))
        else:
            view = tensor.matrix(transposed=module.transposed)
        view = view.rows(module.skipped_rows, view.size[0] - module.skipped_rows)
        if module.fusion is None:
            return view
        units = {Fusion.BY_HEAD: self._spec.head_dim, Fusion.IN_QUARTERS: self._spec.hidden // 4}
        return view.unfused(*self._share(canonical, module.fusion), unit=units.get(module.fusion))

    def check_shape(self, canonical: str, size: tuple[int, int], tensor: StoredTensor) -> None:
        (outputs, inputs), module = size, self._module(canonical, tensor)
        part, shares = self._share(canonical, module.fusion)
        rows = outputs // shares[part] * sum(shares) + module.skipped_rows
        is_vector = canonical.endswith((".bias", "norm.weight"))
        expected = [rows] if is_vector else [inputs, rows] if module.transposed else [rows, inputs]
        expected = [self._spec.experts] * module.all_experts + expected
        if list(tensor.shape) != expected:
            raise CheckpointError(
                f"{tensor} has shape {list(tensor.shape)} where the config needs {expected}; "
                "use the config that belongs to these weights"
            )


def canonical_views(family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]) -> dict[str, View]:
    """A view of every tensor that `spec` needs."""
    lookup = Lookup(family, spec, stored)
    views = {}
    for canonical, size in spec.required_tensors().items():
        tied = lookup.names("head.weight") if canonical == "tokens.weight" and spec.tied_head else []
        tensor = lookup.require(lookup.names(canonical) + tied)
        lookup.check_shape(canonical, size, tensor)
        views[canonical] = lookup.view(canonical, tensor)
    return views


def warn_of_unused(names: Iterable[str]) -> None:
    unused = sorted(name for name in names if name.endswith((".weight", ".bias")) and not name.endswith(_MASK_BUFFERS))
    if unused:
        warnings.warn(f"the config has no use for {len(unused)} tensors, such as {unused[0]}", stacklevel=2)


def whole_tensors(views: Mapping[str, View]) -> Tensors:
    return {canonical: _core.TiledTensor([view.tile()]) for canonical, view in views.items()}


def canonical_tensors(family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]) -> Tensors:
    """For a checkpoint of whole tensors. Unties the spec's head if the checkpoint has another of its own."""
    lookup = Lookup(family, spec, stored)
    tokens, head = (lookup.find(lookup.names(name)) for name in ("tokens.weight", "head.weight"))
    if spec.tied_head and tokens and head and not head.same_values(tokens):
        warnings.warn(f"the config ties {head.name} to {tokens.name}, but they differ; using both", stacklevel=2)
        spec.tied_head = False
    views = canonical_views(family, spec, stored)
    if spec.causal:  # An encoder's files hold heads, which are not the engine's.
        warn_of_unused(stored.keys() - {view.tensor.name for view in views.values()} - {head and head.name})
    return whole_tensors(views)
