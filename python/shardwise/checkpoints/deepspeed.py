"""The shards that DeepSpeed-Inference writes to save_mp_checkpoint_path."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardwise import _core
from shardwise.checkpoints.files import read_tensors
from shardwise.checkpoints.tensors import StoredTensor, View, dense_strides, join_ranks
from shardwise.checkpoints.views import Lookup, Tensors
from shardwise.errors import CheckpointError
from shardwise.families.family import QKV, Family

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
_FAMILIES = ("bloom", "gpt2", "gpt_neo", "gpt_neox", "gptj", "llama", "mistral", "opt", "qwen2", "qwen3")


class _Rank:
    """What one rank saved: its layers under the kernels' names, or under Hugging Face's if AutoTP split them."""

    def __init__(self, family: Family, spec: _core.ModelSpec, stored: dict[str, StoredTensor], number: int) -> None:
        self._number = number
        self._family = family
        self._spec = spec
        self._is_gated = spec.mlps[0].gated
        self._lookup = Lookup(family, spec, stored)
        self._injected = any(name.endswith("attention.attn_qkvw") for name in stored)
        self._layer = self._lookup.names("layers.#.attention_norm.weight")[0].partition("#")[0]

    def has_layer(self, index: int) -> bool:
        names = [f"{self._layer}{index}.norm_w", *self._lookup.names(f"layers.{index}.attention_norm.weight")]
        return self._lookup.find(names) is not None

    def view(self, canonical: str) -> View:
        if not (self._injected and canonical.startswith("layers.")):
            return self._lookup.view(canonical, self._lookup.require(self._lookup.names(canonical)))
        _, index, role, parameter = canonical.split(".")
        tensor = self._lookup.require([f"{self._layer}{index}.{_KERNEL_NAMES[role]}{parameter[0]}"])
        view = self._scaled(tensor, index, role) if tensor.type_name == "I8" else tensor.matrix(transposed=True)
        if role in QKV:
            by_head = self._family.model_type == "bloom"
            return view.unfused(QKV.index(role), (1, 1, 1), unit=self._spec.attentions[0].head_dim if by_head else None)
        return view.unfused(("up", "gate").index(role), (1, 1)) if role in ("up", "gate") and self._is_gated else view

    def _scaled(self, tensor: StoredTensor, layer: str, role: str) -> View:
        """An 8-bit matrix. Each stored row has a scale, and is an output, except in what DeepSpeed 0.7.7 saved."""
        if not (scale := self._lookup.find([f"{tensor.name}.scale"])):
            raise CheckpointError(f"{tensor} has 8-bit values and no scales; use the model's unquantised weights")
        is_sound = all(len(part.shape) == 2 and part.strides == dense_strides(part.shape) for part in (tensor, scale))
        if not is_sound or scale.type_name != "F32" or not 0 < tensor.shape[0] <= scale.shape[0] <= scale.span:
            raise CheckpointError(
                f"{tensor} has shape {list(tensor.shape)} and scales of {list(scale.shape)} in {scale.type_name}, "
                "which is not a float32 scale for each row; use the model's unquantised weights"
            )
        rows, width = tensor.shape
        fused = self._lookup.require([f"{self._layer}{layer}.attention.attn_qkvw"])
        transposed = fused.shape[-1:] != (self._spec.hidden,)
        scales = np.frombuffer(scale.storage.read(scale.offset, 4 * scale.shape[0]), np.float32)
        if len(scales) > rows:
            scales = self._own_scales(tensor, scales, 1 if transposed else self._stacked(role))
        storage = tensor.storage.scale_bytes(tensor.offset, width, scales.tolist())
        return replace(tensor, storage=storage, type_name="F16", offset=0).matrix(transposed=transposed)

    def _stacked(self, role: str) -> int:
        """The matrices that were each sliced, and then put one below the other."""
        if role in QKV:
            return 1 if self._family.model_type == "bloom" else 3
        return 2 if role in ("up", "gate") and self._is_gated else 1

    def _own_scales(self, tensor: StoredTensor, scales: np.ndarray, stacked: int) -> np.ndarray:
        """Of a matrix that was quantised before it was sliced."""
        rows = tensor.shape[0]
        if len(scales) % rows or rows % stacked or self._number >= len(scales) // rows:
            raise CheckpointError(
                f"{tensor} has {len(scales)} scales for {rows} rows; use the model's unquantised weights"
            )
        return scales.reshape(stacked, len(scales) // rows, -1)[:, self._number].ravel()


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
    if family.model_type not in _FAMILIES:
        raise CheckpointError(
            f"{description} lists DeepSpeed's shards of a {family.model_type} model, whose layout shardwise does not "
            "know; use the model's own weights"
        )
    whole = read_tensors(common)
    by_rank = enumerate(_files_by_rank(shards, ranks, description))
    saved = [_Rank(family, spec, read_tensors(files) | whole, number) for number, files in by_rank]
    if saved[0].has_layer(len(spec.layers)):
        raise CheckpointError(
            f"{description} holds more than the config's {len(spec.layers)} layers; "
            "use the config that belongs to these weights"
        )
    sizes = spec.required_tensors()
    return {name: join_ranks([rank.view(name) for rank in saved], size) for name, size in sizes.items()}
