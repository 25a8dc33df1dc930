"""The shards that DeepSpeed-Inference writes to save_mp_checkpoint_path."""

import re
from collections.abc import Sequence
from pathlib import Path

from shardwise import _core
from shardwise.checkpoints.files import read_tensors
from shardwise.checkpoints.tensors import StoredTensor, View, join_ranks
from shardwise.checkpoints.views import FUSED, Lookup, Tensors
from shardwise.errors import CheckpointError
from shardwise.families.family import Family

# What kernel injection calls a layer's tensors. "w" or "b" follows.
_KERNEL_NAMES = {
    "attention_norm": "norm_",
    "query": "attention.attn_qkv",
    "key": "attention.attn_qkv",
    "value": "attention.attn_qkv",
    "attention_out": "attention.attn_o",
    "mlp_norm": "mlp.attn_n",
    "up": "mlp.inter_",
    "gate": "mlp.inter_",
    "down": "mlp.output_",
}


class _Rank:
    """What one rank saved: its layers under the kernels' names, or under Hugging Face's if AutoTP split them."""

    def __init__(self, family: Family, spec: _core.ModelSpec, stored: dict[str, StoredTensor]) -> None:
        self._family = family
        self._spec = spec
        self._lookup = Lookup(family, stored)
        self._injected = any(name.endswith("attention.attn_qkvw") for name in stored)
        self._layer = self._lookup.module("attention_norm.weight").name.partition("{}")[0]

    def has_layer(self, index: int) -> bool:
        names = [f"{self._layer}{index}.norm_w", *self._lookup.names(f"layers.{index}.attention_norm.weight")]
        return self._lookup.find(names) is not None

    def view(self, canonical: str) -> View:
        if not (self._injected and canonical.startswith("layers.")):
            return self._lookup.view(
                canonical, self._lookup.require(self._lookup.names(canonical)), self._spec.head_dim
            )
        _, index, role, parameter = canonical.split(".")
        tensor = self._lookup.require([f"{self._layer}{index}.{_KERNEL_NAMES[role]}{parameter[0]}"])
        tensor.element_type()  # Quantised matrices lie the other way round, so their type is the better complaint.
        view = tensor.matrix(transposed=True)
        if role in FUSED:
            by_head = self._family.model_type == "bloom"
            return view.unfused(FUSED.index(role), 3, run=self._spec.head_dim if by_head else None)
        return view.unfused(("up", "gate").index(role), 2) if role in ("up", "gate") and self._spec.gated_mlp else view


def _files_by_rank(shards: Sequence[Path], ranks: int, description: str) -> list[Sequence[Path]]:
    for index, path in enumerate(shards):
        named = re.search(r"tp_(\d{1,9})(_\d+)?\.pt$", path.name)
        if named and int(named[1]) != index % ranks:
            raise CheckpointError(
                f"{description} lists {path.name} where a file of rank {index % ranks} of {ranks} belongs, so a shard "
                "is missing or out of order; restore the list that was saved"
            )
    if len(shards) % ranks != 0:
        raise CheckpointError(
            f"{description} lists {len(shards)} shards for {ranks} ranks, so one is missing after {shards[-1].name}; "
            "restore the list that was saved"
        )
    return [shards[rank::ranks] for rank in range(ranks)]


def read_shards(
    family: Family, spec: _core.ModelSpec, common: Sequence[Path], shards: Sequence[Path], ranks: int, description: str
) -> Tensors:
    whole = read_tensors(common)
    saved = [_Rank(family, spec, read_tensors(files) | whole) for files in _files_by_rank(shards, ranks, description)]
    if saved[0].has_layer(len(spec.layers)):
        raise CheckpointError(
            f"{description} holds more than the config's {len(spec.layers)} layers; "
            "use the config that belongs to these weights"
        )
    sizes = spec.required_tensors()
    return {name: join_ranks([rank.view(name) for rank in saved], size) for name, size in sizes.items()}
