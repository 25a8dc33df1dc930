"""Finds the canonical matrices [outputs, inputs] that the engine loads among tensors with Hugging Face names."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardwise import _core
from shardwise.checkpoints.tensors import INTEGER_TYPES, StoredTensor, View, dense_strides, join_ranks
from shardwise.errors import CheckpointError
from shardwise.families import ngrams
from shardwise.families.family import Axis, Family, Fusion, Module

Tensors = dict[str, _core.TiledTensor]  # By canonical name.

_OLD_NORM_NAMES = {"weight": "gamma", "bias": "beta"}
_PACKED_ENDINGS = (".qweight", ".weight_packed", "_blocks")  # In place of a weight's, in a quantised checkpoint.


def parse_canonical(canonical: str) -> tuple[str, list[str], str]:
    """The role, the numbers of the layer and the expert if it has any, and "weight" or "bias"."""
    *path, parameter = canonical.split(".")
    return ".".join(path[2::2] or path), path[1::2], parameter


def is_flipped(canonical: str, module: Module) -> bool:
    return canonical.split(".")[-2] in module.flipped


class Lookup:
    """Finds canonical tensors, such as "layers.3.query.bias", in one checkpoint."""

    def __init__(self, family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]) -> None:
        self._family = family
        self._spec = spec
        self._stored = stored

    @functools.cached_property
    def sizes(self) -> dict[str, tuple[int, int]]:
        return self._spec.required_tensors()

    @functools.cached_property
    def _layers(self) -> list[list[Any]]:
        return self._spec.layers

    def _modules(self, canonical: str) -> dict[str, Module]:
        """By the names that the tensor may have."""
        role, numbers, parameter = parse_canonical(canonical)
        modules = {}
        for module in self._family.alternatives(role):
            modules[module.tensor_name(numbers, parameter)] = module
            if module.name.endswith("LayerNorm"):
                modules[module.tensor_name(numbers, _OLD_NORM_NAMES[parameter])] = module
        return modules

    def module(self, canonical: str, tensor: StoredTensor) -> Module:
        modules = self._modules(canonical)
        module = modules.get(self._family.bare_name(tensor.name), next(iter(modules.values())))
        if module.transposed is None:
            upright = self.stored_shape(canonical, self.sizes[canonical], module)
            return dataclasses.replace(module, transposed=list(tensor.shape) != upright)
        return module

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
        modules = (name.removesuffix(".weight") for name in names)
        if codes := self.find(module + ending for module in modules for ending in _PACKED_ENDINGS):
            raise CheckpointError(
                f"{codes} is quantised, and config.json has no quantization_config that says how; "
                "use the config that belongs to these weights"
            )
        origins = list(dict.fromkeys(tensor.origin for tensor in self._stored.values())) or ["the checkpoint"]
        where = origins[0] + (f" and {len(origins) - 1} more files" if len(origins) > 1 else "")
        raise CheckpointError(
            f'there is no tensor {names[0]} (with or without the prefix "{self._family.prefix}") in {where}; '
            "use the config that belongs to these weights, and all of their files"
        )

    def _turns(self, canonical: str, fusion: Fusion) -> int:
        blocks = self._layers[int(parse_canonical(canonical)[1][0])]
        mixer = next(block for block in blocks if not isinstance(block, _core.NgramSpec))
        mixer = mixer.attention if isinstance(mixer, _core.ParallelSpec) else mixer
        match fusion:
            case Fusion.STACKED:
                return 1
            case Fusion.BY_KEY_HEAD:
                return int(mixer.key_heads if isinstance(mixer, _core.ScanSpec) else mixer.kv_heads)
            case Fusion.BY_HEAD:
                return int(mixer.heads)
            case Fusion.IN_QUARTERS:
                return 4
            case Fusion.ALTERNATING:
                return self.sizes[canonical][0]

    def _shares(self, canonical: str, module: Module) -> tuple[list[int], int]:
        """The rows that each part of a fused tensor has in a turn, and the number of turns."""
        owner, turns = canonical.rsplit(".", 2)[0], self._turns(canonical, module.fusion)
        sizes = {part: self.sizes[f"{owner}.{part}.weight"] for part in module.parts}
        return [size[1] if part in module.flipped else size[0] // turns for part, size in sizes.items()], turns

    def view(self, canonical: str, tensor: StoredTensor) -> View:
        """The part of `tensor` that is canonical. It may be one rank's shard."""
        module, (_, numbers, parameter) = self.module(canonical, tensor), parse_canonical(canonical)
        fixed = (1, 0) if module.is_depthwise and parameter == "weight" else None
        fixed = (0, int(numbers[1])) if module.all_experts else fixed
        if module.holds_ids and tensor.type_name in INTEGER_TYPES:
            tensor = self._ids_as_floats(canonical, tensor)
        whole = tensor.matrix(transposed=bool(module.transposed), fixed=fixed, unit_axes=module.unit_axes)
        return self.own_part(canonical, module, whole)

    def _experts(self, canonical: str) -> int:
        blocks = self._layers[int(parse_canonical(canonical)[1][0])]
        return next(block.experts for block in blocks if isinstance(block, _core.MoeSpec))

    def _ids_as_floats(self, canonical: str, tensor: StoredTensor) -> StoredTensor:
        ids, count = tensor.integers(), self._experts(canonical)
        if (outside := ids[(ids < 0) | (ids >= count)]).size:
            raise CheckpointError(
                f"{tensor} names expert {outside[0]}, and the layer has {count}; "
                "use the config that belongs to these weights"
            )
        storage = _core.Storage.borrow(ids.astype(np.float32, order="C"))
        return StoredTensor(tensor.name, tensor.origin, storage, "F32", tensor.shape, dense_strides(tensor.shape))

    def parts(self, canonical: str) -> list[StoredTensor]:
        """The runs of its rows, if the files have cut it."""
        role, numbers, _ = parse_canonical(canonical)
        for module in self._family.alternatives(role):
            if module.in_parts:
                found = (self.find([module.in_parts.format(*numbers, part)]) for part in itertools.count())
                return [part for part in itertools.takewhile(bool, found) if part]
        return []

    def check_hashes(self) -> None:
        """transformers hashes n-grams by the numbers in the files, and the engine by those that the config gives."""
        for index, (first, *_) in enumerate(self._layers):
            for name, values in ngrams.stored_hashes(first).items() if isinstance(first, _core.NgramSpec) else ():
                if (tensor := self.find([name.format(index)])) and tensor.integers().tolist() != values:
                    raise CheckpointError(
                        f"{tensor} is not what the config's seed, vocab_size and ngram_vocab_size_base give; "
                        "use the config that belongs to these weights"
                    )

    def own_part(self, canonical: str, module: Module, whole: View) -> View:
        view = self.own_columns(canonical, module, self.own_rows(canonical, module, whole))
        return view.flipped() if is_flipped(canonical, module) else view

    def _layer_share(self, canonical: str, size: int) -> tuple[int, int]:
        each = size // len(self._layers)
        return int(parse_canonical(canonical)[1][0]) * each, each

    def own_rows(self, canonical: str, module: Module, view: View) -> View:
        """The canonical part of any matrix that has a row for each output of `module`, before any flip."""
        view = view.rows(module.skipped_rows, view.size[0] - module.skipped_rows)
        if module.all_layers is Axis.OUTPUTS:
            return view.rows(*self._layer_share(canonical, view.size[0]))
        if not module.parts:
            return view
        part, (shares, _) = module.parts.index(canonical.split(".")[-2]), self._shares(canonical, module)
        if module.fusion is not Fusion.STACKED:
            return view.unfused(part, shares, unit=1, keeps_turns=is_flipped(canonical, module))
        return view.unfused(part, [share // math.gcd(*shares) for share in shares])  # A shard has the same ratios.

    def own_columns(self, canonical: str, module: Module, view: View) -> View:
        """The same for a matrix that has a column for each input."""
        return view.columns(*self._layer_share(canonical, view.size[1])) if module.all_layers is Axis.INPUTS else view

    def stored_shape(self, canonical: str, size: tuple[int, int], module: Module) -> list[int]:
        shape = list(size)
        if module.parts:
            shares, turns = self._shares(canonical, module)
            shape = [sum(shares) * turns, size[0] // turns if is_flipped(canonical, module) else size[1]]
        shape[0] += module.skipped_rows
        if module.all_layers is not None:
            shape[module.all_layers] *= len(self._layers)
        if (module.is_bare and size[1] == 1 and not module.holds_ids) or canonical.endswith((".bias", "norm.weight")):
            shape.pop()
        elif module.is_depthwise:
            shape.insert(1, 1)
        elif module.transposed:
            shape.reverse()
        if module.all_experts:
            shape.insert(0, self._experts(canonical))
        for axis in module.unit_axes:
            shape.insert(axis, 1)
        return shape

    def check_shape(self, canonical: str, size: tuple[int, int], tensor: StoredTensor) -> None:
        expected = self.stored_shape(canonical, size, self.module(canonical, tensor))
        if list(tensor.shape) != expected:
            raise CheckpointError(
                f"{tensor} has shape {list(tensor.shape)} where the config needs {expected}; "
                "use the config that belongs to these weights"
            )


def canonical_views(
    family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor], known: Mapping[str, View] | None = None
) -> dict[str, View]:
    """A view of every tensor that `spec` needs. Those that are `known` are not looked for."""
    lookup = Lookup(family, spec, stored)
    views = dict(known or {})
    for canonical, size in spec.required_tensors().items():
        if canonical in views:
            continue
        tied = lookup.names("head.weight") if canonical == "tokens.weight" and spec.tied_head else []
        tensor = lookup.require(lookup.names(canonical) + tied)
        lookup.check_shape(canonical, size, tensor)
        views[canonical] = lookup.view(canonical, tensor)
    return views


def cut_tables(lookup: Lookup, spec: _core.ModelSpec) -> dict[str, list[StoredTensor]]:
    tables = (f"layers.{index}.ngram_table.weight" for index in range(len(spec.layers) if spec.ngrams else 0))
    return {canonical: parts for canonical in tables if (parts := lookup.parts(canonical))}


def unused_tensors(
    family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Those that are no canonical tensor of `spec`, nor its tied head."""
    lookup = Lookup(family, spec, stored)
    wanted = (*spec.required_tensors(), "head.weight")
    used = {tensor.name for canonical in wanted for tensor in lookup.find_all(lookup.names(canonical))}
    used |= {part.name for parts in cut_tables(lookup, spec).values() for part in parts}
    return {name: tensor for name, tensor in stored.items() if name not in used}


def whole_tensors(views: Mapping[str, View]) -> Tensors:
    return {canonical: _core.TiledTensor([view.tile()]) for canonical, view in views.items()}


def canonical_tensors(
    family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor], known: Mapping[str, View] | None = None
) -> Tensors:
    """For a checkpoint of whole tensors. A head that differs from the table unties the spec's, as in transformers."""
    lookup = Lookup(family, spec, stored)
    tokens, head = (lookup.find(lookup.names(name)) for name in ("tokens.weight", "head.weight"))
    if spec.tied_head and head and (not head.same_values(tokens) if tokens else "tokens.weight" in (known or {})):
        spec.tied_head = False
    lookup.check_hashes()
    cut = {canonical: [part.matrix() for part in parts] for canonical, parts in cut_tables(lookup, spec).items()}
    views = canonical_views(family, spec, stored, {**(known or {}), **{name: parts[0] for name, parts in cut.items()}})
    for canonical in views:
        lookup.refuse_ambiguity(canonical)
    return whole_tensors(views) | {name: join_ranks(parts, lookup.sizes[name]) for name, parts in cut.items()}
