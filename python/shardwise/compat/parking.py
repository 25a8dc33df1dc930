"""Makes room on a GPU whose parameters cannot be freed one by one.

PyTorch gives the driver only whole segments back, and from_pretrained(device_map=...) puts a model into one.
"""

from collections.abc import Sequence

import torch

from shardwise import _core
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.live import bytes_by_device, give_back_memory

_HARMLESS_BYTES = 128 << 20  # What a segment may hold beside a parameter.


def stuck_parameters(anatomy: Anatomy) -> list[str]:
    """Those whose memory returns to the driver only together with much else."""
    on_gpu = {name: parameter for name, parameter in anatomy.parameters().items() if parameter.is_cuda}
    if not on_gpu or torch.cuda.get_allocator_backend() != "native":
        return []
    segments = [
        range(segment["address"], segment["address"] + segment["total_size"])
        for segment in torch.cuda.memory_snapshot()
        if not segment.get("is_expandable")
    ]
    return [
        name
        for name, parameter in on_gpu.items()
        if any(parameter.data_ptr() in span and len(span) - parameter.nbytes > _HARMLESS_BYTES for span in segments)
    ]


class Parking:
    """Keeps parameters on the host for a while."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._homes: dict[str, torch.device] = {}

    def park(self, names: Sequence[str]) -> bool:
        """Whether the host had room for them."""
        if sum(bytes_by_device(self._anatomy, names).values()) > _core.free_memory_of("cpu").free * 0.9:
            return False
        for name in names:
            parameter = self._anatomy.weight(name)
            if parameter.is_cuda:  # A tied one comes twice.
                self._homes[name] = parameter.device
                parameter.data = parameter.data.cpu()
        give_back_memory()
        return True

    def undo(self) -> None:
        for name, device in self._homes.items():
            parameter = self._anatomy.weight(name)
            parameter.data = parameter.data.to(device)
