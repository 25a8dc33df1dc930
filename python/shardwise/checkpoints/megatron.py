"""Megatron-LM's GPT checkpoints: a file for each tensor-parallel rank of each pipeline stage."""

import re
from collections.abc import Sequence
from pathlib import Path

from shardwise import _core
from shardwise.checkpoints.pickles import read_pickle
from shardwise.checkpoints.tensors import StoredTensor, View, join_ranks
from shardwise.checkpoints.views import Tensors
from shardwise.errors import CheckpointError
from shardwise.families.family import QKV

_NAMES = {
    "tokens": "word_embeddings",
    "positions": "position_embeddings",
    "attention_norm": "input_layernorm",
    "query": "attention.query_key_value",
    "key": "attention.query_key_value",
    "value": "attention.query_key_value",
    "attention_out": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
    "final_norm": "final_layernorm",
    "head": "output_layer",
}
_CONTAINERS = re.compile(r"^((module|language_model|embedding|transformer|encoder)\.)+")


class _Rank:
    """One tensor-parallel rank's tensors, from all stages."""

    def __init__(self, spec: _core.ModelSpec, stages: Sequence[Path], version: float | None) -> None:
        self._attention = spec.attentions[0]
        self._path = stages[0]
        self._stored: dict[str, StoredTensor] = {}
        self.layers = 0
        for path in stages:
            pickle = read_pickle(path)
            self._check_heads(path, getattr(pickle.fields.get("args"), "num_attention_heads", self._attention.heads))
            self._version = pickle.fields.get("checkpoint_version", 0) if version is None else version
            self._add_stage(pickle.tensors)
        if not isinstance(self._version, int | float) or not (self._version in (0, 1) or self._version >= 2):
            raise CheckpointError(f"{self._path} has checkpoint version {self._version!r}; give 0, 1.0, 2.0 or later")

    def _check_heads(self, path: Path, heads: object) -> None:
        """No tensor's shape would show this."""
        if heads != self._attention.heads:
            raise CheckpointError(
                f"{path} was trained with {heads} attention heads, and the config has {self._attention.heads}; "
                "use the config that belongs to these weights"
            )

    def _add_stage(self, tensors: list[StoredTensor]) -> None:
        """Each stage counts its layers from 0."""
        before = self.layers
        for tensor in tensors:
            name = _CONTAINERS.sub("", tensor.name).replace("self_attention.", "attention.")
            if layer := re.match(r"layers\.(\d{1,9})\.(.*)", name):
                name = f"layers.{before + int(layer[1])}.{layer[2]}"
                self.layers = max(self.layers, before + int(layer[1]) + 1)
            self._stored.setdefault(name, tensor)

    def view(self, canonical: str) -> View:
        *layer, role, parameter = canonical.split(".")
        name = ".".join([*layer, _NAMES.get(role, role), parameter])
        if name not in self._stored:
            raise CheckpointError(
                f"there is no tensor {name} in {self._path} or its later stages; use a GPT-2 config that belongs to "
                "these weights, and list all of their files"
            )
        view = self._stored[name].matrix()
        if role not in QKV:
            return view
        run = None if self._version == 0 else 1 if self._version == 1 else self._attention.head_dim
        return view.unfused(QKV.index(role), (1, 1, 1), unit=run)


def _without_padding(views: list[View], rows: int) -> list[View]:
    """The vocabulary is padded at its end, so that the ranks get equal shares."""
    kept = []
    for view in views:
        kept.append(view.rows(0, min(view.size[0], rows)))
        rows -= kept[-1].size[0]
    return kept


def _stages_by_rank(paths: Sequence[Path], description: str) -> list[list[Path]]:
    places = [re.search(r"mp_rank_(\d{1,9})(?:_(\d{1,9}))?", f"{path.parent.name}/{path.name}") for path in paths]
    if not all(places):
        return [[path] for path in paths]
    files = {(int(place[1]), int(place[2] or 0)): path for place, path in zip(places, paths, strict=True) if place}
    ranks, stages = (len({place[axis] for place in files}) for axis in (0, 1))
    if len(paths) != len(files) or files.keys() != {(r, s) for r in range(ranks) for s in range(stages)}:
        listed = ", ".join(place[0] for place in places if place)
        raise CheckpointError(f"{description} lists {listed}, so a shard is missing or listed twice; list each once")
    return [[files[rank, stage] for stage in range(stages)] for rank in range(ranks)]


def read_megatron(spec: _core.ModelSpec, paths: Sequence[Path], version: float | None, description: str) -> Tensors:
    ranks = [_Rank(spec, stages, version) for stages in _stages_by_rank(paths, description)]
    if ranks[0].layers != len(spec.layers):
        raise CheckpointError(
            f"the files that {description} lists hold {ranks[0].layers} layers, and the config has {len(spec.layers)}; "
            "use the config that belongs to these weights, and list every stage"
        )
    tensors = {}
    for name, size in spec.required_tensors().items():
        views = [rank.view(name) for rank in ranks]
        by_vocabulary = name in ("tokens.weight", "head.weight")
        tensors[name] = join_ranks(_without_padding(views, size[0]) if by_vocabulary else views, size)
    return tensors
