"""DeepSpeed's memory printout."""

import gc

import torch

from shardwise import _core, comm
from shardwise.accelerator import get_accelerator


def see_memory_usage(message: str, force: bool = False) -> None:
    """If forced, rank 0 prints the memory in use, and the peak starts again."""
    if not force or comm.get_rank() != 0:
        return
    gc.collect()
    accelerator, size = get_accelerator(), _core.format_bytes
    now, peak = size(accelerator.memory_allocated()), size(accelerator.max_memory_allocated())
    print(message)
    if accelerator.device_name() == "cuda":
        free, total = torch.cuda.mem_get_info()
        print(f"GPU: {size(total - free)} of {size(total)} in use; PyTorch holds {now} (peak {peak})")
    else:
        print(f"Process: {now} resident (peak {peak})")
    print(f"Host: {size(_core.free_memory_of('cpu').free)} free", flush=True)
    accelerator.reset_peak_memory_stats()
