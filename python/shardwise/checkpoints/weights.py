"""The weights in a folder, in whichever format it has them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from shardwise import _core
from shardwise.checkpoints.companions import HEAD_NAME
from shardwise.checkpoints.comparison import Matrix, matrices_of
from shardwise.checkpoints.description import DESCRIPTION_NAME, Description
from shardwise.checkpoints.files import is_file, read_json, read_tensors, require_inside
from shardwise.checkpoints.quantized.quantization import Quantization
from shardwise.checkpoints.quantized.reader import read_quantized
from shardwise.checkpoints.repository import Repository
from shardwise.checkpoints.sharded import read_sharded
from shardwise.checkpoints.tensors import StoredTensor
from shardwise.checkpoints.unused import check_unused
from shardwise.checkpoints.views import Tensors, canonical_tensors, unused_tensors
from shardwise.checkpoints.weight_sets import INDEX, WeightSet, find_sets, refuse_rivals
from shardwise.errors import NotFoundError
from shardwise.families.family import Family

_FILES = ("model.safetensors", "pytorch_model.bin")  # In transformers' order. Either may instead have an index.
_NOT_WHOLE = (_core.MANIFEST_NAME, DESCRIPTION_NAME)
LISTS_OF_WEIGHTS = [*(name + INDEX for name in _FILES), *_NOT_WHOLE]


def holds_weights(repository: Repository) -> bool:
    return any(map(repository.has, (*_FILES, *LISTS_OF_WEIGHTS)))


def indexed_names(repository: Repository) -> list[str] | None:
    """The tensors that the index lists, if the weights have one and no single file takes its place."""
    found = next((name for file in _FILES for name in (file, file + INDEX) if repository.has(name)), "")
    return list(WeightSet(repository, found).weight_map()) if found.endswith(INDEX) else None


def _find(repository: Repository, config: Mapping[str, Any]) -> list[WeightSet]:
    """The one to load comes first."""
    formats = [[name, name + INDEX] for name in _FILES]
    if named := config.get("transformers_weights"):
        require_inside(str(named), f"{repository.name}'s config.json")
        formats = [[str(named)]]
    sets = [WeightSet(repository, _core.MANIFEST_NAME)] if repository.has(_core.MANIFEST_NAME) else []
    sets += find_sets(repository, formats)
    # The description that shardwise writes stands for the manifest, or for that of the folder that this is a copy of.
    if repository.has(DESCRIPTION_NAME) and not (
        sets and (repository.on_hub or read_json(repository.path / DESCRIPTION_NAME).get("type") == "shardwise")
    ):
        sets.append(WeightSet(repository, DESCRIPTION_NAME))
    if not sets:
        advice = "load it once with access to the hub, or " if repository.on_hub else "restore the weights, or "
        raise NotFoundError(
            f"{repository.name} has no {', '.join(names[0] for names in formats)}, index of them or "
            f"{_core.MANIFEST_NAME}; {advice}save the model again"
        )
    return sets


class Weights:
    """`config` has the fields of the folder's config.json. `quantization` reads its scheme, if one is needed."""

    def __init__(
        self, repository: Repository, config: Mapping[str, Any], quantization: Callable[[], Quantization | None]
    ) -> None:
        self._repository, self._config, self._quantization = repository, config, quantization
        self._sets = _find(repository, config)
        self.are_whole = self._sets[0].name not in _NOT_WHOLE

    def are_complete(self) -> bool:
        """Whether all of their files are there."""
        return not self._sets[0].is_remnant()

    @functools.cached_property
    def stored(self) -> dict[str, StoredTensor]:
        """The tensors that have transformers' names. Of a pre-sharded folder, that is only the task head."""
        return self._stored_in(self._sets[0], peek=False)

    def tensors(self, family: Family, spec: _core.ModelSpec) -> Tensors:
        untouched = spec.copy()
        tensors, plain = self._canonical(self._sets[0], self.stored, family, spec)
        is_sharded = self._sets[0].name == _core.MANIFEST_NAME
        saved = _core.saved_spec(self._repository.path) if is_sharded and self._sets[1:] else None
        untouched.quantization = _core.WeightFormat.dense
        if saved:
            untouched.copy_formats(saved)
        refuse_rivals(self._sets, lambda found: self._matrices(found, family, untouched.copy()))
        if self.are_whole and spec.causal:  # An encoder's files hold heads of many kinds.
            check_unused(unused_tensors(family, spec, plain), family, spec, self._config, self._repository.name)
        return tensors

    def _stored_in(self, found: WeightSet, *, peek: bool) -> dict[str, StoredTensor]:
        if found.name == _core.MANIFEST_NAME:
            head = _core.companions_folder(self._repository.path) / HEAD_NAME
            return read_tensors([head] if is_file(head) else [])
        return {} if found.name == DESCRIPTION_NAME else read_tensors(found.files(), peek=peek)

    def _canonical(
        self, found: WeightSet, stored: Mapping[str, StoredTensor], family: Family, spec: _core.ModelSpec
    ) -> tuple[Tensors, Mapping[str, StoredTensor]]:
        """With those of `stored` that have nothing to do with quantisation."""
        if found.name == _core.MANIFEST_NAME:
            self._repository.fetch_matching(["rank-*.safetensors"])
            return read_sharded(self._repository.path, spec), stored
        if found.name == DESCRIPTION_NAME:
            self._repository.fetch_matching(["*.pt"])
            return Description(found.path).tensors(family, spec), stored
        if quantization := self._quantization():
            return read_quantized(family, spec, stored, quantization, self._config)
        return canonical_tensors(family, spec, stored), stored

    def _matrices(self, found: WeightSet, family: Family, spec: _core.ModelSpec) -> dict[str, Matrix]:
        """For comparing two sets. Both are quantised if the one to load is."""
        stored = self._stored_in(found, peek=True)
        if found.name != _core.MANIFEST_NAME:  # No values are rounded to a publisher's formats.
            spec.formats = {}
        tensors, plain = self._canonical(found, stored, family, spec)
        tensors = _core.prepare_sources(spec, tensors)
        matrices = {name: Matrix(tensors[name], size) for name, size in spec.required_tensors().items()}
        heads = {n: tensor for n, tensor in unused_tensors(family, spec, plain).items() if not family.is_in_body(n)}
        return {"head.weight": matrices["tokens.weight"]} | matrices | matrices_of(heads)
