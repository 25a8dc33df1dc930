"""Offloading for a model that PyTorch runs: each matrix stays in host memory, and is copied over for each use."""

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from shardwise.compat.live import give_back_memory
from shardwise.compat.split.weights import type_for
from shardwise.errors import UnsupportedError

_WEIGHTS_SHARE = 0.8  # Of a GPU's free memory. The rest is for activations and the cache.


def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "changing, casting, moving, copying or saving an offloaded weight is not supported; "
        "do it before init_inference or initialize"
    )


class HostWeight(torch.Tensor):  # type: ignore[misc]
    """A tensor on `device` whose values lie in host memory.

    Hooks on modules would miss code that reads a child's weight, and would leave `model.device` saying "cpu".
    """

    host: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl
    __deepcopy__ = __reduce_ex__ = storage = untyped_storage = _refuse

    @staticmethod
    def __new__(cls: Any, host: torch.Tensor, device: torch.device) -> Any:
        with torch.inference_mode(False):  # A view takes its base's version counter, which inference tensors lack.
            weight = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
            )
        weight.host = host
        return weight

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Behind a module's to() and half() too. PyTorch's own setter would leave `host` as it was."""
        if value is not self:
            _refuse()

    def fetch(self) -> torch.Tensor:
        return self.host.to(self.device, non_blocking=self.device.type == "cuda" and self.host.is_pinned(), copy=True)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        declared = function._schema.arguments
        given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
        for argument in declared:
            if argument.alias_info and argument.alias_info.is_write:
                tree_map_only(cls, _refuse, given.get(argument.name))
        # Under inference_mode, composites such as `to` arrive whole.
        if function.is_view and (result := function.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if function.is_view and isinstance(args[0], cls):  # So one expert of a stack moves by itself.
            views = function(args[0].host, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: cls(view, args[0].device), views)
        args, kwargs = tree_map_only(cls, cls.fetch, (args, kwargs))
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self.dtype} weight of shape {list(self.shape)} for {self.device}, in host memory>"


def has_room(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    give_back_memory()
    needed = sum(parameter.numel() for parameter in model.parameters() if parameter.device != device) * dtype.itemsize
    return bool(needed <= _WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0])


def place(model: torch.nn.Module, device: torch.device, dtype: torch.dtype | None, *, streams: bool, pin: bool) -> int:
    """Casts and moves a tensor at a time. With `streams` matrices stay on the host, and their bytes are returned."""
    owners: dict[torch.Tensor, list[str]] = {}  # A tied parameter stays tied.
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if streams and parameter.ndim > 1 and parameter.is_cpu and type(parameter) is torch.nn.Parameter:
            owners.setdefault(parameter, []).append(path)
    held = 0
    while owners:
        parameter, paths = owners.popitem()
        host = parameter.detach().to(type_for(model, paths[0], parameter, dtype))
        weight = torch.nn.Parameter(HostWeight(host.pin_memory() if pin else host, device), requires_grad=False)
        held += host.nbytes
        for path in paths:
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, weight)
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not isinstance(tensor, HostWeight):
            tensor.data = tensor.data.to(device, type_for(model, path, tensor, dtype))
    return held
