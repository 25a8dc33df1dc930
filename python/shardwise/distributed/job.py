"""The job that a launcher has started this process in, if any."""

import os
import re
import sys
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from shardwise._util.extras import require_torch
from shardwise.distributed.interfaces import interface_towards
from shardwise.errors import ConfigError, RankTimeoutError

# Each launcher's variables for the rank, the world's size, the rank on this host, and the ranks on this host.
# A launcher that another has started comes before it.
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
    # A batch script has SLURM_NTASKS too, and is one process. Only srun sets the step's count.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
]
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    local_rank: int
    local_size: int


def _number(variables: Mapping[str, str], name: str, least: int, below: int = 2**24) -> int:
    text = variables[name].strip()
    if not (text.isdecimal() and least <= int(text) < below):
        raise ConfigError(f"the launcher set {name}={text!r}; it must be from {least} to {below - 1}")
    return int(text)


def _local_size(text: str, node: str) -> int | None:
    """A number, or Slurm's numbers for all of its hosts, as in "4(x2),3", of which this host's has index `node`."""
    hosts_before = int(node) if node.isdecimal() and "," in text else 0
    for found in re.finditer(r"(\d{1,9})(?:\(x(\d{1,9})\))?", text):
        hosts_before -= int(found[2] or 1)
        if hosts_before < 0:
            return max(int(found[1]), 1)
    return None


def job_at(rank: int, size: int, variables: Mapping[str, str]) -> Job:
    """Where a rank is on its host. Several launchers can describe one process, and each may know only a part of that.

    `srun --mpi=pmi2` sets PMI_RANK without a local rank, and job scripts export RANK from SLURM_PROCID.
    """
    local_rank = None
    for rank_name, size_name, local_rank_name, local_size_name in _LAUNCHERS:
        if [variables.get(name, "").strip() for name in (rank_name, size_name)] != [str(rank), str(size)]:
            continue
        own = _number(variables, local_rank_name, 0) if variables.get(local_rank_name) else None
        local_rank = own if local_rank is None else local_rank
        local_size = _local_size(variables.get(local_size_name, ""), variables.get("SLURM_NODEID", ""))
        if local_size:
            return Job(rank, size, rank % local_size if local_rank is None else local_rank, local_size)
    if local_rank is None and variables.get("LOCAL_RANK"):
        local_rank = _number(variables, "LOCAL_RANK", 0)
    return Job(rank, size, rank if local_rank is None else local_rank, size)


def job_from_variables(variables: Mapping[str, str]) -> Job | None:
    for rank_name, size_name, *_ in _LAUNCHERS:
        if variables.get(rank_name) and variables.get(size_name):
            size = _number(variables, size_name, 1)
            return job_at(_number(variables, rank_name, 0, size), size, variables)
    return None


def _started_distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def current_job() -> Job | None:
    """A process group that the program has set up itself counts as a launcher."""
    if distributed := _started_distributed():
        return job_at(distributed.get_rank(), distributed.get_world_size(), os.environ)
    return job_from_variables(os.environ)


def choose_interface() -> None:
    """gloo would go by this host's name, which often means loopback."""
    if "MASTER_ADDR" in os.environ and (interface := interface_towards(os.environ["MASTER_ADDR"])):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _export(job: Job, port: int | None) -> None:
    """MPI and Slurm name no meeting point. The port comes from the job's name, so that two jobs keep apart."""
    if "MASTER_ADDR" not in os.environ and job.local_size < job.size:
        raise ConfigError("the job spans several hosts and MASTER_ADDR is not set; set it to rank 0's IP address")
    name = "/".join(os.environ[name] for name in _JOB_NAMES if name in os.environ)
    usual_port = 10_000 + zlib.crc32(os.fsencode(name)) % 19_000 if name else 29_500
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", str(port or usual_port))
    if job.local_size < job.size:
        choose_interface()
    os.environ.update(RANK=str(job.rank), WORLD_SIZE=str(job.size))
    os.environ.update(LOCAL_RANK=str(job.local_rank), LOCAL_WORLD_SIZE=str(job.local_size))


def start_distributed(
    job: Job, timeout: float, *, backend: str | None = None, port: int | None = None, address: str | None = None
) -> Any:
    """Initialises torch.distributed unless that is done, and returns it."""
    torch = require_torch("running under a launcher")
    if _started_distributed():
        return torch.distributed
    if address is None:
        _export(job, port)
    has_nccl = torch.cuda.is_available() and torch.distributed.is_nccl_available()
    if backend in (None, "nccl"):
        backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    try:
        torch.distributed.init_process_group(
            backend, address, timedelta(seconds=timeout), world_size=job.size, rank=job.rank
        )
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        kind = RankTimeoutError if "time" in reason.lower() else ConfigError
        across = ". Across hosts, give MASTER_ADDR as a number, or set GLOO_SOCKET_IFNAME"
        raise kind(
            f"rank {job.rank} could not meet the job's other ranks ({reason}); every rank must load the model, "
            f"and MASTER_PORT must be free{across * (job.local_size < job.size)}"
        ) from error
    return torch.distributed
