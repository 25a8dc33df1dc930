"""PyTorch tensors and NumPy arrays as memory that the engine reads."""

import sys
from typing import Any

import numpy as np

from shardwise import _core
from shardwise._util.arguments import wrong_type
from shardwise.checkpoints.tensors import StoredTensor, dense_strides
from shardwise.errors import InputError, UnsupportedError

_TYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}  # Other floats are read as float32.
_ORIGIN = "the update"


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _type_of(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if _is_torch(value) else str(value.dtype.name)


def _stored(name: str, value: Any, storage: _core.Storage) -> StoredTensor:
    shape = tuple(value.shape)
    return StoredTensor(name, _ORIGIN, storage, _TYPE_NAMES.get(_type_of(value), "F32"), shape, dense_strides(shape))


def describe(name: str, value: Any, *, holds_ids: bool = False) -> StoredTensor:
    """Its type and shape, without its values."""
    if not (_is_torch(value) or isinstance(value, np.ndarray)):
        raise wrong_type(name, value, "a PyTorch tensor or a NumPy array")
    if "float" not in _type_of(value) and not holds_ids:
        raise InputError(f"{name} has type {_type_of(value)}; give unquantised weights, in a floating-point type")
    if hasattr(value, "full_tensor"):
        raise UnsupportedError(f"{name} is a DTensor, which holds only a shard; pass its full_tensor()")
    if _is_torch(value) and (value.is_meta or str(value.layout) != "torch.strided"):
        raise InputError(f"{name} is {'on the meta device' if value.is_meta else 'sparse'}; give its dense values")
    return _stored(name, value, _core.LentMemory(name, 0))


def gpu_of(value: Any) -> str | None:
    return str(value.device) if _is_torch(value) and value.is_cuda else None


class Loans:
    """Lends values to the engine, and copies only those that are not contiguous or have another type."""

    def __init__(self) -> None:
        self._storages: dict[Any, _core.Storage] = {}  # Tied tensors share one, and so are known to be equal.

    def lend(self, name: str, value: Any, *, from_gpu: bool) -> StoredTensor:
        """Without `from_gpu`, a tensor on a GPU is first copied to the host."""
        is_torch = _is_torch(value)
        key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride()) if is_torch else id(value)
        if key not in self._storages:
            self._storages[key] = self._of_tensor(name, value, from_gpu) if is_torch else self._of_array(value)
        return _stored(name, value, self._storages[key])

    @staticmethod
    def _of_array(array: Any) -> _core.Storage:
        dtype = array.dtype.newbyteorder("=") if _type_of(array) in _TYPE_NAMES else np.float32
        return _core.Storage.borrow(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8))

    def _of_tensor(self, name: str, tensor: Any, from_gpu: bool) -> _core.Storage:
        torch = sys.modules["torch"]
        dtype = tensor.dtype if _type_of(tensor) in _TYPE_NAMES else torch.float32
        dense = tensor.detach().to(tensor.device if from_gpu else "cpu", dtype).contiguous()
        if not dense.is_cuda:
            return _core.Storage.borrow(dense.view(-1).view(torch.uint8).numpy())
        return _core.Storage.borrow_from_gpu(dense, name, dense.device.index, dense.data_ptr(), dense.nbytes)


def finish_pending_work(values: list[Any]) -> None:
    """The engine's streams do not wait for PyTorch's. A tensor on the host may await a copy from the current GPU."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return
    gpus = {gpu_of(value) for value in values if gpu_of(value) or (_is_torch(value) and value.is_pinned())}
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
