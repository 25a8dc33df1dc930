"""A tower's tensors. They stay in the checkpoint's files until they are needed, and none of this needs PyTorch."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardwise import _core
from shardwise.checkpoints.companions import TOWER_NAME
from shardwise.checkpoints.tensors import ELEMENT_BYTES, StoredTensor
from shardwise.errors import CheckpointError
from shardwise.training import values

_PIECE = 2**22  # Bytes. Reading holds the GIL.
# Parts of names that differ between checkpoints and transformers' modules, and what stands for them here.
_SPELLINGS = {
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    "embed_vision.multimodal_embedder.": "embed_vision.",
}


def key_of(name: str) -> str:
    """The same for every naming of one tensor."""
    name = name.removeprefix("model.")
    return next((new + name.removeprefix(old) for old, new in _SPELLINGS.items() if name.startswith(old)), name)


def in_tower(tensors: Mapping[str, Any], modules: tuple[str, ...]) -> dict[str, Any]:
    return {key: tensor for name, tensor in tensors.items() if (key := key_of(name)).partition(".")[0] in modules}


def _stamp(origin: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        status = Path(origin).stat()
        return status.st_ino, status.st_mtime_ns
    return None


class TowerWeights:
    def __init__(self, stored: Mapping[str, StoredTensor], modules: tuple[str, ...]) -> None:
        self.tensors: dict[str, StoredTensor] = in_tower(stored, modules)
        self._modules = modules
        self._stamps = {origin: _stamp(origin) for origin in {tensor.origin for tensor in self.tensors.values()}}

    def read(self, key: str) -> np.ndarray:
        """Its elements' bits, as integers."""
        tensor = self.tensors[key]
        # An open file outlives its removal or its replacement, but not a write in place.
        then, now = self._stamps.get(tensor.origin), _stamp(tensor.origin)
        if then and now and then[0] == now[0] and then != now:
            raise CheckpointError(
                f"{tensor.origin} has changed since the model was loaded, and holds its vision tower; load it again"
            )
        size = ELEMENT_BYTES.get(tensor.type_name) or tensor.element_type()[1]
        data = np.empty(tensor.span * size, np.uint8)
        for start in range(0, data.size, _PIECE):
            piece = data[start : start + _PIECE]
            piece[:] = np.frombuffer(tensor.storage.read(tensor.offset + start, piece.size), np.uint8)
        strides = [stride * size for stride in tensor.strides]
        return np.require(np.ndarray(tensor.shape, f"<i{size}", data, strides=strides), requirements="C")

    def update(self, given: Mapping[str, Any]) -> bool:
        """Copies those of a trainer's tensors that are the tower's and have changed. Returns whether there were any."""
        changed = {}
        for key, value in in_tower(given, self._modules).items():
            values.describe(key, value)
            lent = values.Loans().lend(key, value, from_gpu=False)
            if key not in self.tensors or not lent.same_values(self.tensors[key]):
                copy = np.frombuffer(lent.storage.read(0, lent.span * lent.element_type()[1]), np.uint8)
                changed[key] = dataclasses.replace(lent, storage=_core.Storage.borrow(copy))
        self.tensors |= changed
        return bool(changed)

    def companion(self) -> dict[str, bytes]:
        """The file for a pre-sharded folder. The safetensors package writes bfloat16 only from PyTorch."""
        header, arrays, end = {}, [], 0
        for key, tensor in sorted(self.tensors.items()):
            arrays.append(self.read(key))
            start, end = end, end + arrays[-1].nbytes
            header[key] = {"dtype": tensor.type_name, "shape": tensor.shape, "data_offsets": (start, end)}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        parts: list[Any] = [len(text).to_bytes(8, "little"), text, *(array.data for array in arrays)]
        return {TOWER_NAME: b"".join(parts)} if arrays else {}
