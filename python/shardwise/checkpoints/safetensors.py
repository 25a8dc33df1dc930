"""Reads a safetensors header. The safetensors package does not reveal the offsets that ranks read from."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise._core import DType
from shardwise.errors import CheckpointError

_TYPES = {"F32": (DType.float32, 4), "F16": (DType.float16, 2), "BF16": (DType.bfloat16, 2)}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class StoredTensor:
    """A contiguous tensor in a file."""

    name: str
    path: Path
    type_name: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def element_type(self) -> tuple[DType, int]:
        """The type and its bytes. Only tensors that are used need one that we know."""
        if self.type_name not in _TYPES:
            raise CheckpointError(
                f"tensor {self.name} in {self.path} has type {self.type_name}; use weights in {', '.join(_TYPES)}"
            )
        return _TYPES[self.type_name]

    def same_values(self, other: "StoredTensor") -> bool:
        if (self.type_name, self.shape) != (other.type_name, other.shape):
            return False
        chunk = 1 << 22
        with self.path.open("rb") as mine, other.path.open("rb") as theirs:
            mine.seek(self.offset)
            theirs.seek(other.offset)
            lengths = (min(chunk, self.size - done) for done in range(0, self.size, chunk))
            return all(mine.read(length) == theirs.read(length) for length in lengths)


def _entry(path: Path, name: str, fields: Any, data: range) -> StoredTensor:
    begin, end = fields["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (begin, end, *fields["shape"])):
        raise ValueError(f"tensor {name} has a size that is no whole number")
    tensor = StoredTensor(name, path, str(fields["dtype"]), tuple(fields["shape"]), data.start + begin, end - begin)
    if end > len(data):
        raise ValueError(f"tensor {name} ends {end - len(data)} bytes past the end, so it is truncated")
    if tensor.type_name in _TYPES and math.prod(tensor.shape) * tensor.element_type()[1] != tensor.size:
        raise ValueError(f"tensor {name} has {tensor.size} bytes for shape {list(tensor.shape)}")
    return tensor


def read_header(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            data = range(8 + length, path.stat().st_size)
            if length > _MAX_HEADER_BYTES or data.start > data.stop:
                raise ValueError(f"its header claims {length} bytes")
            header = json.loads(file.read(length))
        return [_entry(path, name, fields, data) for name, fields in header.items() if name != "__metadata__"]
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path} as safetensors: {error}; copy or download it again") from error
