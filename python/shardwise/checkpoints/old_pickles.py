"""The format of torch.save before PyTorch 1.6, which recent releases of it refuse to read with weights_only.

A file is five pickles: a magic number, a version, facts about the machine, the content, and the keys of its storages.
The storages follow in that order, each after its element count. Every name in a pickle gets an inert stand-in here,
or is refused, so nothing is imported or run. The later zip archives hold the same content, and are read here for a
quick look without PyTorch.
"""

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from shardwise import _core
from shardwise.checkpoints.archives import plain_records
from shardwise.checkpoints.tensors import StoredTensor

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "DoubleStorage": ("F64", 8),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
    "CharStorage": ("I8", 1),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
}
# Megatron-LM stores its arguments, and NumPy's random state.
_RECORDS = {"argparse.Namespace", "numpy.dtype", "numpy.ndarray", "_codecs.encode"}
_RECORDS |= {"numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"}


@dataclass
class OldTensor:
    key: str  # Of its storage.
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Reader(pickle._Unpickler):  # The one in C sizes a table by a number that the file gives.
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, tuple[str, int]] = {}  # The type's name and its bytes.

    def persistent_load(self, pid: Any) -> str:
        _, kind, key, _, _, *view = pid  # An archive's has no view.
        if view not in ([], [None]):
            raise ValueError("it holds a view of a storage, from before PyTorch 0.4")
        self.storages.setdefault(key, _STORAGES[kind])
        return str(key)

    def find_class(self, module: str, name: str) -> Any:
        """Stand-ins are made anew each time, since a pickle can set their attributes."""

        class Record:
            def __init__(self, *_: Any) -> None:
                pass

            def __setstate__(self, state: Any) -> None:
                vars(self).update(state if isinstance(state, dict) else {})

        full = f"{module}.{name}"
        if module in ("torch", "torch.cuda") and name in _STORAGES:
            return name
        if full in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda key, first, shape, strides, *_: OldTensor(key, first, tuple(shape), tuple(strides))
        if full in ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        if full == "collections.OrderedDict":
            return type("StateDict", (dict,), {})
        if full in _RECORDS:
            return Record
        raise pickle.UnpicklingError(f"GLOBAL {full} is not allowed")


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


class OldPickle:
    """`content` has an OldTensor in place of each tensor."""

    def __init__(self, path: Path, storage: _core.Storage) -> None:
        self._path, self._storage = path, storage
        self._places: dict[str, range] = {}
        self.content, self._types = self._read_archive() if is_archive(path) else self._read_stream()

    def _read_archive(self) -> tuple[Any, dict[str, tuple[str, int]]]:
        records = {record.name.partition("/")[2]: record for record in plain_records(self._path)}
        reader = _Reader(io.BytesIO(self._storage.read(records["data.pkl"].place, records["data.pkl"].size)))
        content = reader.load()
        for key in reader.storages:
            record = records[f"data/{key}"]
            self._places[key] = range(record.place, record.place + record.size)
        return content, reader.storages

    def _read_stream(self) -> tuple[Any, dict[str, tuple[str, int]]]:
        with self._path.open("rb") as file:
            if _Reader(file).load() != _MAGIC:
                raise ValueError("torch.save did not write it")
            _Reader(file).load()
            if not _Reader(file).load()["little_endian"]:
                raise ValueError("it was written on a big-endian machine")
            reader = _Reader(file)
            content = reader.load()
            for key in _Reader(file).load():
                size = int.from_bytes(file.read(8), "little") * reader.storages[key][1]
                self._places[key] = range(file.tell(), file.tell() + size)
                if self._places[key].stop > self._path.stat().st_size:
                    raise ValueError("it is truncated")
                file.seek(self._places[key].stop)
        return content, reader.storages

    def describe(self, name: str, tensor: OldTensor) -> StoredTensor:
        (type_name, element_bytes), place = self._types[tensor.key], self._places[tensor.key]
        if not all(
            type(number) is int and 0 <= number < 2**62 for number in (tensor.first, *tensor.shape, *tensor.strides)
        ):
            raise ValueError(f"tensor {name} has a size that is absurd, or no whole number")
        start = place.start + tensor.first * element_bytes
        stored = StoredTensor(name, str(self._path), self._storage, type_name, tensor.shape, tensor.strides, start)
        if start + stored.span * element_bytes > place.stop:
            raise ValueError(f"tensor {name} reaches past its storage")
        return stored
