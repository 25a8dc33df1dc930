"""Reads a safetensors header. The safetensors package does not reveal the offsets that ranks read from."""

import json
import math
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise.checkpoints.tensors import ELEMENT_BYTES, StoredTensor, dense_strides
from shardwise.errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_MAX_AXES = 32


def _entry(path: Path, storage: _core.Storage, name: str, fields: Any, data: range) -> StoredTensor:
    begin, end = fields["data_offsets"]
    shape, type_name = tuple(fields["shape"]), str(fields["dtype"])
    if len(shape) > _MAX_AXES or not all(
        type(number) is int and 0 <= number < 2**62 for number in (begin, end, *shape)
    ):
        raise ValueError(f"tensor {name} has a size that is absurd, or no whole number")
    if end > len(data):
        raise ValueError(f"tensor {name} ends {end - len(data)} bytes past the end, so it is truncated")
    if type_name in ELEMENT_BYTES and math.prod(shape) * ELEMENT_BYTES[type_name] != end - begin:
        raise ValueError(f"tensor {name} has {end - begin} bytes for shape {list(shape)}")
    return StoredTensor(name, str(path), storage, type_name, shape, dense_strides(shape), data.start + begin)


def read_header(path: Path) -> list[StoredTensor]:
    storage = _core.Storage.open_file(path)
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            data = range(8 + length, path.stat().st_size)
            if length > _MAX_HEADER_BYTES or data.start > data.stop:
                raise ValueError(f"its header claims {length} bytes")
            header = json.loads(file.read(length))
        return [_entry(path, storage, name, fields, data) for name, fields in header.items() if name != "__metadata__"]
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path} as safetensors: {error}; copy or download it again") from error
