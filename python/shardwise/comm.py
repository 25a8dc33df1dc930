"""DeepSpeed's comm module, over torch.distributed. A process that no launcher started is a world of one."""

import os
from datetime import timedelta
from typing import Any

import torch

from shardwise.distributed.job import current_job, job_at, start_distributed


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta = timedelta(seconds=600),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Initialises torch.distributed from the launcher's variables, unless that is done."""
    job = job_at(rank, world_size, os.environ) if rank >= 0 and world_size > 0 else current_job()
    if dist_init_required is False or is_initialized():
        return
    if job is None:
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    else:
        start_distributed(
            job, timeout.total_seconds(), backend=dist_backend, port=distributed_port, address=init_method
        )


def is_initialized() -> bool:
    return bool(torch.distributed.is_initialized())


def get_world_size(group: Any = None) -> int:
    job = current_job()
    return int(torch.distributed.get_world_size(group)) if is_initialized() else job.size if job else 1


def get_rank(group: Any = None) -> int:
    job = current_job()
    return int(torch.distributed.get_rank(group)) if is_initialized() else job.rank if job else 0


def get_local_rank() -> int:
    job = current_job()
    return job.local_rank if job else 0


def barrier(group: Any = None) -> None:
    if is_initialized():
        torch.distributed.barrier(group)
