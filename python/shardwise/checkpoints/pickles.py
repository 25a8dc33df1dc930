"""Finds the tensors in a file that torch.save wrote, without running its code or holding its weights."""

import argparse
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise._util.extras import require_torch
from shardwise.checkpoints.archives import check_records, plain_records
from shardwise.checkpoints.old_pickles import OldPickle, OldTensor, is_archive
from shardwise.checkpoints.tensors import TORCH_TYPE_NAMES, StoredTensor
from shardwise.errors import CheckpointError

_WRAPPERS = ("module", "model", "state_dict")  # Where training programs put the weights.
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Pickle:
    tensors: list[StoredTensor]  # Nested dictionaries give names with dots.
    fields: Mapping[Any, Any]  # The top level, as it was saved.


def _unpickle(path: Path, **options: Any) -> Any:
    import numpy as np
    import torch

    # Megatron-LM stores its arguments, and NumPy's random state as an array.
    rebuild_array = np.empty(0).__reduce__()[0]
    harmless = [argparse.Namespace, np.ndarray, np.dtype, type(np.dtype(np.uint32)), rebuild_array]
    harmless += [(rebuild_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    allowed = torch.serialization.get_safe_globals()
    with warnings.catch_warnings(), torch.serialization.safe_globals([g for g in harmless if g not in allowed]):
        warnings.simplefilter("ignore")
        return torch.load(path, weights_only=True, **options)


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # Only what has imported PyTorch can have made one of its tensors.
    return isinstance(value, OldTensor) or (torch is not None and isinstance(value, torch.Tensor))


def _leaves(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and len(value) == 2:  # DeepSpeed pairs a weight with a scale.
        if _is_tensor(value[1]):
            yield f"{name}.scale", value[1]
        value = value[0]
    if _is_tensor(value):
        yield name, value
    elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else str(key), depth + 1)


def _weights(content: Any) -> list[tuple[str, Any]]:
    if not isinstance(content, Mapping):
        raise ValueError(f"it holds a {type(content).__name__} and no state dict")
    inner = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)
    return list(_leaves(inner))


def _places_on_meta(path: Path) -> tuple[Any, list[int | None]]:
    content = _unpickle(path, map_location="meta")
    return content, [getattr(t.untyped_storage(), "_checkpoint_offset", None) for _, t in _weights(content)]


def _places_in_mapping(path: Path) -> tuple[Any, list[int | None]]:
    """For a PyTorch that does not say where a tensor lies. The mapped pages are never touched."""
    content = _unpickle(path, map_location="cpu", mmap=True)
    lines = re.findall(rb"^(\w+)-(\w+) \S+ (\w+) \S+ [1-9]", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    mappings = [[int(number, 16) for number in line] for line in lines]

    def place(address: int) -> int | None:
        return next((offset + address - start for start, end, offset in mappings if start <= address < end), None)

    return content, [place(tensor.untyped_storage().data_ptr()) for _, tensor in _weights(content)]


def _described(path: Path, name: str, tensor: Any, storage: _core.Storage, start: int) -> StoredTensor:
    type_name = TORCH_TYPE_NAMES.get(str(tensor.dtype), str(tensor.dtype))
    offset = start + tensor.storage_offset() * tensor.element_size()
    return StoredTensor(name, str(path), storage, type_name, tuple(tensor.shape), tensor.stride(), offset)


def _reach(tensor: Any) -> int:
    """The bytes of its storage that a tensor needs."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((tensor.storage_offset() + last + 1) * tensor.element_size())


def _read_in_place(path: Path, storage: _core.Storage) -> Pickle | None:
    records = plain_records(path)
    check_records(path, records)
    sizes = {record.place: record.size for record in records}
    for find_places in (_places_on_meta, _places_in_mapping) if records else ():
        content, places = find_places(path)
        found = list(zip(_weights(content), places, strict=True))
        if all(t.numel() == 0 or _reach(t) <= sizes.get(place or 0, 0) for (_, t), place in found):
            return Pickle([_described(path, name, t, storage, place or 0) for (name, t), place in found], content)
    return None


def _read_whole(path: Path) -> Pickle:
    import torch

    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
            raise ValueError(f"its record {damaged} does not match its checksum")
    content = _unpickle(path, map_location="cpu")
    tensors = []
    for name, tensor in _weights(content):
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        tensors.append(_described(path, name, tensor, _core.Storage.borrow(memory), 0))
    return Pickle(tensors, content)


def _read_old(path: Path, storage: _core.Storage) -> Pickle:
    old = OldPickle(path, storage)
    return Pickle([old.describe(name, tensor) for name, tensor in _weights(old.content)], old.content)


def peek_pickle(path: Path) -> Pickle:
    """For a look at a few values: it checks no checksum, and imports PyTorch only for an unusual file."""
    try:
        return _read_old(path, _core.Storage.open_file(path))
    except Exception:  # A pickle can raise anything, and the full reader says what is wrong with it.
        return read_pickle(path)


def read_pickle(path: Path) -> Pickle:
    """Only an archive that another tool has compressed is read whole."""
    require_torch(f"reading {path}")
    storage = _core.Storage.open_file(path)
    try:
        if not is_archive(path):
            return _read_old(path, storage)
        return _read_in_place(path, storage) or _read_whole(path)
    except Exception as error:  # A damaged pickle can raise anything.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise CheckpointError(
                f"{path} would run {refused[1]}, and shardwise runs no code from a checkpoint; "
                "if you trust the file, load it yourself and save its tensors alone"
            ) from None
        reason = "it is no plain state dict" if "weights_only" in str(error) else str(error).partition("\n")[0]
        raise CheckpointError(
            f"cannot read {path} as a PyTorch checkpoint: {reason or 'it ends early'}; copy or download it again"
        ) from error
