"""Reads the tensors of heads: drafters that work on the model's hidden states, and may borrow its token table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from shardwise import _core
from shardwise.checkpoints.comparison import Matrix, same_bands
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.quantized.reader import find_quantized, shared_formats
from shardwise.checkpoints.tensors import INTEGER_TYPES, StoredTensor, View
from shardwise.checkpoints.unused import BUFFERS
from shardwise.checkpoints.views import Lookup, Tensors, whole_tensors
from shardwise.errors import CheckpointError
from shardwise.families.family import Family, Modules
from shardwise.speculation.drafter import PREFIX, Drafter, Target
from shardwise.speculation.head_config import RETRAIN

# Codes of these are decoded as they load.
_ALWAYS_DENSE = ("fc", "token_projection", "state_projection", "markov_tokens", "markov_head")
_COMPARED_ROWS = 64


@dataclass(frozen=True)
class Layout:
    """Where one publisher keeps the tensors of one kind of heads."""

    modules: Modules
    ignored: tuple[str, ...] = ()  # The starts of the names of tensors that drafting does not need.
    inside: str = ""  # The start of all their names, if they share the model's files.
    prefixes: tuple[str, ...] = ("model.",)  # What may come before a name. Longest first.
    exceptions: Mapping[str, list[str]] = field(default_factory=dict)  # The names of single canonical tensors.

    def family(self, model: _core.ModelSpec) -> Family:
        *others, prefix = self.prefixes
        return Family("drafter", lambda _: model, prefix, self.modules, other_prefixes=tuple(others))


def _token_ids(offsets: StoredTensor, rows: int, vocabulary: int) -> list[int]:
    """`offsets` is d2t, which holds the model's id of each row of the head, less the row's number."""
    if offsets.type_name not in INTEGER_TYPES or offsets.shape != (rows,):
        raise CheckpointError(
            f"{offsets} has shape {list(offsets.shape)} and type {offsets.type_name} where the config needs {rows} "
            "whole numbers; use the config that belongs to these weights"
        )
    ids = np.arange(rows) + offsets.integers()
    if (outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))).size:
        raise CheckpointError(
            f"{offsets} maps row {outside[0]} to token {ids[outside[0]]}, and the model has {vocabulary} tokens; "
            f"{RETRAIN}"
        )
    return list(ids.tolist())


class Heads(Drafter):
    def __init__(self, name: str, spec: _core.DraftSpec, layout: Layout, folder: ModelFolder, target: Target) -> None:
        self.name, self.spec, self._layout, self._folder, self._target = name, spec, layout, folder, target
        model = spec.model
        self._family = layout.family(model)
        self._is_reduced = model.vocabulary != target.spec.vocabulary
        spec.own_tokens, spec.own_head = False, self._is_reduced
        spec.token_ids = list(range(model.vocabulary)) if self._is_reduced else []
        quantization = folder.quantization
        self._set_formats(quantization.estimate_formats(self._family, model, None) if quantization else {})

    def _set_formats(self, formats: Mapping[str, _core.MatrixFormat]) -> None:
        """`quantize` applies to heads that did not come quantised."""
        borrowed = ["tokens"] * (not self.spec.own_tokens) + ["head"] * (not self.spec.own_head)
        formats = {key: held for key, held in formats.items() if key not in (*_ALWAYS_DENSE, *borrowed)}
        model = self.spec.model
        model.quantization = _core.WeightFormat.dense if formats else self._target.quantize
        model.formats = formats
        self.spec.model = model

    def _holds(self, role: str, names: Iterable[str]) -> bool:
        starts = tuple(f"{module.name}." for module in self._family.alternatives(role))
        return any(self._family.bare_name(name).startswith(starts) for name in names)

    def _own_tensors(self) -> dict[str, StoredTensor]:
        bare, layout = self._family.bare_name, self._layout
        return {
            name: tensor
            for name, tensor in self._folder.stored_tensors().items()
            if bare(name).startswith(layout.inside) and not bare(name).startswith(layout.ignored)
            if not name.endswith(BUFFERS)
        }

    def read(self) -> Tensors:
        spec, family, stored = self.spec, self._family, self._own_tensors()
        spec.own_tokens = self._holds("tokens", stored)
        spec.own_head = self._is_reduced or self._holds("head", stored)
        lookup = Lookup(family, spec.model, stored)
        if offsets := lookup.require(["d2t"]) if self._is_reduced else lookup.find(["d2t"]):
            ids = _token_ids(offsets, spec.model.vocabulary, self._target.spec.vocabulary)
            spec.token_ids = ids if self._is_reduced or ids != list(range(len(ids))) else []
            del stored[offsets.name]
        sizes = {name.removeprefix(PREFIX): size for name, size in spec.required_tensors(self._target.spec).items()}

        views: dict[str, View] = {}
        formats: dict[str, _core.MatrixFormat | None] = {}
        if quantization := self._folder.quantization:
            views, formats, stored = find_quantized(family, spec.model, stored, quantization, sizes)
        lookup, unused = Lookup(family, spec.model, stored), dict(stored)
        for canonical in (name for name in sizes if name not in views):
            tensor = lookup.require(self._layout.exceptions.get(canonical) or lookup.names(canonical))
            lookup.check_shape(canonical, sizes[canonical], tensor)
            views[canonical] = lookup.view(canonical, tensor)
            unused.pop(tensor.name, None)
        if unused:
            raise CheckpointError(
                f"{unused[min(unused)]} is no part of the heads that the config describes, and shardwise would not "
                "apply it; use the config that belongs to these weights, or other heads"
            )
        self._set_formats(shared_formats(formats))
        return whole_tensors(views)


def borrow_copies(spec: _core.DraftSpec, own: Tensors, target: _core.ModelSpec, theirs: Tensors) -> None:
    """Removes from `own` a token table or a head that is a copy of the model's, going by a sample of its rows."""
    size = (target.vocabulary, target.embedding)
    rows = np.linspace(0, size[0] - 1, _COMPARED_ROWS, dtype=int).tolist()
    rows += [spec.mask_token] * (spec.kind == _core.DraftKind.BLOCK)  # Training may change that row alone.

    def is_copy(name: str, original: str) -> bool:
        tensors = own.get(name), theirs.get(original)
        if tensors[0] is None or tensors[1] is None or any(tensor and tensor.dtype is None for tensor in tensors):
            return False
        return same_bands(Matrix(tensors[0], size), Matrix(tensors[1], size), ((row, 1) for row in rows))

    if is_copy("tokens.weight", "tokens.weight"):
        spec.own_tokens = False
        del own["tokens.weight"]
    is_comparable = not spec.token_ids and not target.head_bias
    if is_comparable and is_copy("head.weight", "tokens.weight" if target.tied_head else "head.weight"):
        spec.own_head = False
        del own["head.weight"]
