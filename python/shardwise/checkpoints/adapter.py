"""A LoRA adapter's tensors. This says what each changes. The engine merges them as it reads, or keeps them apart."""

from dataclasses import dataclass, replace

import numpy as np

from shardwise import _core
from shardwise.checkpoints.adapter_config import AdapterConfig
from shardwise.checkpoints.comparison import Matrix, matrices_of
from shardwise.checkpoints.files import read_tensors
from shardwise.checkpoints.repository import Repository
from shardwise.checkpoints.tensors import StoredTensor, View
from shardwise.checkpoints.views import Lookup, Tensors, is_flipped, unused_tensors
from shardwise.checkpoints.weight_sets import find_sets, refuse_rivals
from shardwise.errors import CheckpointError, NotFoundError
from shardwise.families.family import Family

_FORMATS = (["adapter_model.safetensors"], ["adapter_model.bin"])
_PREFIX = "base_model.model."
_TOKENS, _HEAD = "tokens.weight", "head.weight"
# The ends of the factors' names, with the parameter that each changes. A table's factors are stored transposed.
_LEFT = {".lora_B.weight": "weight", ".lora_B.bias": "bias", ".lora_embedding_A": "weight"}
_RIGHT = {".lora_A.weight": "weight", ".lora_embedding_B": "weight"}
_ONE = np.ones(1, np.float32)


def _read(repository: Repository) -> dict[str, StoredTensor]:
    sets = list(find_sets(repository, _FORMATS))
    if not sets:
        raise NotFoundError(
            f"{repository.name} has an adapter_config.json and no adapter_model.safetensors or adapter_model.bin; "
            "restore the adapter's weights, or remove its config"
        )
    refuse_rivals(sets, lambda found: matrices_of(read_tensors(found.files(), peek=True)))
    if not (stored := read_tensors(sets[0].files())):
        raise CheckpointError(f"{sets[0].path} holds no tensors; save the adapter again")
    return stored


@dataclass(frozen=True)
class Factors:
    """Of one canonical tensor, to which they add `scale` times their product."""

    left: View  # [outputs, rank]
    right: View  # [rank, inputs]
    scale: float
    is_flipped: bool

    @property
    def spec(self) -> _core.LowRankSpec:
        return _core.LowRankSpec(self.right.size[0], self.scale)


def _merged(tensor: _core.TiledTensor, factors: Factors) -> _core.TiledTensor:
    left, right, scale = factors.left, factors.right, factors.scale
    if factors.is_flipped:
        return _merged_flipped(tensor, left, right, scale)
    if left.tensor.name.endswith(".weight"):
        return tensor.updated(left.source(), right.source(), scale)
    one = _core.SourceTensor(left.tensor.name, _core.Storage.borrow(_ONE), _core.DType.float32, 0, [1], [1])
    return tensor.updated(left.source(), one, scale)


def _merged_flipped(tensor: _core.TiledTensor, left: View, right: View, scale: float) -> _core.TiledTensor:
    """With each head's rows transposed, the update is no product of two thin factors, so it is added here."""
    (heads, rows, rank), inputs, name = left.shape, right.size[1], left.tensor.name
    lefts, rights = (Matrix(_core.TiledTensor([v.tile()]), v.size).rows(0, v.size[0]) for v in (left, right))
    merged = Matrix(tensor, (heads * inputs, rows)).rows(0, heads * inputs)
    merged += scale * (lefts.reshape(heads, rows, rank) @ rights).transpose(0, 2, 1).reshape(merged.shape)
    source = _core.SourceTensor(name, _core.Storage.borrow(merged), _core.DType.float32, 0, merged.shape, [rows, 1])
    return _core.TiledTensor([_core.Tile(source)])


class Adapter:
    """Its tensors go by the names of the base model's parameters that they change."""

    def __init__(self, repository: Repository, config: AdapterConfig) -> None:
        self._config = config
        self._left: dict[str, StoredTensor] = {}  # [outputs, rank]
        self._right: dict[str, StoredTensor] = {}  # [rank, inputs]
        self.replacements: dict[str, StoredTensor] = {}  # Biases, tables and modules_to_save, which it holds whole.
        for name, tensor in _read(repository).items():
            self._sort(name.removeprefix(_PREFIX), tensor)
        for name, tensor in (self._left | self._right).items():
            weight = f"{name.rpartition('.')[0]}.weight"
            if weight not in self._left or weight not in self._right:
                raise CheckpointError(f"{tensor.origin} has only one of the factors of {weight}; save it again")

    def _sort(self, name: str, tensor: StoredTensor) -> None:
        for factors, ends in ((self._left, _LEFT), (self._right, _RIGHT)):
            for end, parameter in ends.items():
                if name.endswith(end):
                    step = -1 if "embedding" in end else 1
                    changed = f"{name.removesuffix(end)}.{parameter}"
                    factors[changed] = replace(
                        tensor, name=changed, shape=tensor.shape[::step], strides=tensor.strides[::step]
                    )
                    return
        name = name.replace(".base_layer.", ".")
        self.replacements[name] = replace(tensor, name=name)

    def unties_head(self, family: Family, spec: _core.ModelSpec) -> bool:
        """In PEFT's forward pass, factors and modules_to_save change only the module that they belong to."""
        factors = Lookup(family, spec, self._left)
        has_factors = factors.find(factors.names(_TOKENS) + factors.names(_HEAD)) is not None
        shared = self._shared_replacements(Lookup(family, spec, self.replacements))
        return spec.causal and (has_factors or not all(shared.values()))

    def merge(self, family: Family, spec: _core.ModelSpec, base: Tensors) -> Tensors:
        """It may untie the spec's head."""
        replacements = Lookup(family, spec, self.replacements)
        tensors = dict(base)
        if spec.tied_head:
            size = spec.required_tensors()[_TOKENS]
            for name, is_shared in self._shared_replacements(replacements).items():
                if is_shared and (table := self._replacement(name, size, replacements)):
                    tensors[_TOKENS] = table
            if self.unties_head(family, spec):
                spec.tied_head, tensors[_HEAD] = False, tensors[_TOKENS]
        factors = self.factors(family, spec)
        for canonical, size in spec.required_tensors().items():
            if whole := self._replacement(canonical, size, replacements):
                tensors[canonical] = whole
            if canonical in factors:
                tensors[canonical] = _merged(tensors[canonical], factors[canonical])
        return tensors

    def factors(self, family: Family, spec: _core.ModelSpec) -> dict[str, Factors]:
        """By canonical tensor. A tied head is listed too."""
        self._refuse_unused(family, spec)
        lookup = Lookup(family, spec, self._left)
        found = ((name, lookup.find(lookup.names(name))) for name in {**spec.required_tensors(), _HEAD: None})
        return {canonical: self._factors(canonical, left, lookup) for canonical, left in found if left}

    @staticmethod
    def _replacement(canonical: str, size: tuple[int, int], lookup: Lookup) -> _core.TiledTensor | None:
        if not (tensor := lookup.find(lookup.names(canonical))):
            return None
        try:
            lookup.check_shape(canonical, size, tensor)
        except CheckpointError as error:
            raise CheckpointError(
                f"{tensor} has shape {list(tensor.shape)}, which is not the base model's; use the model that this "
                "adapter was trained on, and if tokens were added to it, save it after resize_token_embeddings"
            ) from error
        return _core.TiledTensor([lookup.view(canonical, tensor).tile()])

    def _shared_replacements(self, lookup: Lookup) -> dict[str, bool]:
        """For the table and a head tied to it: whether what replaces one goes into the parameter that both share."""
        found = {name: tensor for name in (_TOKENS, _HEAD) if (tensor := lookup.find(lookup.names(name)))}
        if self._config.keeps_tie and len(found) == 2 and found[_TOKENS].same_values(found[_HEAD]):
            return dict.fromkeys(found, True)
        return {name: not self._config.has_own_copy(tensor.name.rpartition(".")[0]) for name, tensor in found.items()}

    def _refuse_unused(self, family: Family, spec: _core.ModelSpec) -> None:
        """A task head that the adapter holds whole is no part of the body, and init_inference reads it by name."""
        whole = unused_tensors(family, spec, self.replacements)
        unused = [tensor for name, tensor in whole.items() if family.is_in_body(name) or ".lora_" in name]
        for tensor in (*unused, *unused_tensors(family, spec, self._left).values()):
            if not family.is_in_tower(tensor.name):
                raise CheckpointError(
                    f"{tensor.origin} changes {tensor.name}, which is no weight that shardwise runs in this "
                    f"{family.model_type} model; use the base model that the adapter was trained on, "
                    "or merge it with PEFT's merge_and_unload and save the model"
                )

    def _factors(self, canonical: str, left: StoredTensor, lookup: Lookup) -> Factors:
        module = left.name.rpartition(".")[0]
        listed = lookup.module(canonical, left)
        right = lookup.own_columns(canonical, listed, self._right[f"{module}.weight"].matrix())
        rows = lookup.own_rows(canonical, listed, left.matrix())
        return Factors(rows, right, self._config.scale(module, right.size[0]), is_flipped(canonical, listed))
