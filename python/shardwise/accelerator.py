"""DeepSpeed's accelerator object: the GPU if there is one, and otherwise the CPU."""

import os
import resource
from pathlib import Path
from typing import Any

import torch

from shardwise import devices
from shardwise.distributed.job import current_job
from shardwise.errors import DeviceError


class Accelerator:
    """Memory figures are PyTorch's on a GPU and the process's on the CPU. `engine.memory()` gives the engine's."""

    def __init__(self) -> None:
        self._on_gpu = not devices.cpu_is_forced() and (torch.cuda.is_available() or devices.has_gpu())
        if self._on_gpu and not torch.cuda.is_available():
            raise DeviceError(
                f"this machine has a GPU that PyTorch {torch.__version__} cannot use; install a build that fits the "
                "driver, or set DS_ACCELERATOR=cpu"
            )

    def is_available(self) -> bool:
        return True

    def device_name(self, device_index: int | None = None) -> str:
        if not self._on_gpu:
            return "cpu"
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def device_count(self) -> int:
        if self._on_gpu:
            return int(torch.cuda.device_count())
        job = current_job()
        return job.local_size if job else 1

    def current_device(self) -> int | str:
        return int(torch.cuda.current_device()) if self._on_gpu else "cpu"

    def current_device_name(self) -> str:
        return f"cuda:{torch.cuda.current_device()}" if self._on_gpu else "cpu"

    def set_device(self, device_index: Any) -> None:
        if self._on_gpu:
            torch.cuda.set_device(device_index)

    def communication_backend_name(self) -> str:
        return "nccl" if self._on_gpu else "gloo"

    def synchronize(self, device_index: Any = None) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(device_index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def memory_allocated(self, device_index: Any = None) -> int:
        if self._on_gpu:
            return int(torch.cuda.memory_allocated(device_index))
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def max_memory_allocated(self, device_index: Any = None) -> int:
        if self._on_gpu:
            return int(torch.cuda.max_memory_allocated(device_index))
        return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, self.memory_allocated())

    def reset_peak_memory_stats(self, device_index: Any = None) -> None:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(device_index)


def get_accelerator() -> Accelerator:
    return Accelerator()
