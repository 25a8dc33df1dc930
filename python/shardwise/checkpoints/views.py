"""Finds the canonical matrices [outputs, inputs] that the engine loads among tensors with Hugging Face names."""

from collections.abc import Iterable, Mapping

from shardwise import _core
from shardwise.checkpoints.tensors import StoredTensor, View
from shardwise.errors import CheckpointError
from shardwise.families.family import Family, Fusion, Module

Tensors = dict[str, _core.TiledTensor]  # By canonical name.

FUSED = ("query", "key", "value")
_GATED = ("gate", "up")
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
        self.attention = spec.attentions[0]  # Families with fused matrices have one shape of heads.
        self._experts = max((block.experts for block in spec.moes), default=0)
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

    def module(self, canonical: str, tensor: StoredTensor) -> Module:
        modules = self._modules(canonical)
        return modules.get(self._family.bare_name(tensor.name), next(iter(modules.values())))

    def names(self, canonical: str) -> list[str]:
        return list(self._modules(canonical))

    def find_all(self, names: Iterable[str]) -> list[StoredTensor]:
        prefixed = (prefix + name for name in names for prefix in ("", *self._family.prefixes))
        return [self._stored[name] for name in prefixed if name in self._stored]

    def find(self, names: Iterable[str]) -> StoredTensor | None:
        return next(iter(self.find_all(names)), None)

    def refuse_ambiguity(self, canonical: str) -> None:
        """Which of two spellings of one name transformers takes depends on its release."""
        found = self.find_all(self.names(canonical))
        for other in found[1:]:
            if not other.same_values(found[0]):
                raise CheckpointError(
                    f"{found[0]} and {other} stand for the same weight, and differ; save the model again"
                )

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
        return order.index(role), (self.attention.heads // self.attention.kv_heads, 1, 1)

    def view(self, canonical: str, tensor: StoredTensor) -> View:
        """The part of `tensor` that is canonical. It may be one rank's shard."""
        module = self.module(canonical, tensor)
        if module.all_experts:
            view = tensor.matrix_of(int(_parse(canonical)[1][1]))
        else:
            view = tensor.matrix(transposed=module.transposed)
        return self.own_rows(canonical, module, view)

    def own_rows(self, canonical: str, module: Module, view: View) -> View:
        """The canonical part of any matrix that has a row for each output of `module`."""
        view = view.rows(module.skipped_rows, view.size[0] - module.skipped_rows)
        if module.fusion is None:
            return view
        units = {Fusion.BY_HEAD: self.attention.head_dim, Fusion.IN_QUARTERS: self._spec.hidden // 4}
        return view.unfused(*self._share(canonical, module.fusion), unit=units.get(module.fusion))

    def check_shape(self, canonical: str, size: tuple[int, int], tensor: StoredTensor) -> None:
        (outputs, inputs), module = size, self.module(canonical, tensor)
        part, shares = self._share(canonical, module.fusion)
        rows = outputs // shares[part] * sum(shares) + module.skipped_rows
        is_vector = canonical.endswith((".bias", "norm.weight"))
        expected = [rows] if is_vector else [inputs, rows] if module.transposed else [rows, inputs]
        expected = [self._experts] * module.all_experts + expected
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


def unused_tensors(
    family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Those that are no canonical tensor of `spec`, nor its tied head."""
    lookup = Lookup(family, spec, stored)
    wanted = (*spec.required_tensors(), "head.weight")
    used = {tensor.name for canonical in wanted for tensor in lookup.find_all(lookup.names(canonical))}
    return {name: tensor for name, tensor in stored.items() if name not in used}


def whole_tensors(views: Mapping[str, View]) -> Tensors:
    return {canonical: _core.TiledTensor([view.tile()]) for canonical, view in views.items()}


def canonical_tensors(family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]) -> Tensors:
    """For a checkpoint of whole tensors. A head that differs from the table unties the spec's, as in transformers."""
    lookup = Lookup(family, spec, stored)
    tokens, head = (lookup.find(lookup.names(name)) for name in ("tokens.weight", "head.weight"))
    if spec.tied_head and tokens and head and not head.same_values(tokens):
        spec.tied_head = False
    views = canonical_views(family, spec, stored)
    for canonical in views:
        lookup.refuse_ambiguity(canonical)
    return whole_tensors(views)
