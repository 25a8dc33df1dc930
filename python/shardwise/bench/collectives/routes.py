"""The ways in which this machine's ranks can be run and joined."""

import ctypes
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwise import _core

_NCCL = "libnccl.so.2"


@dataclass(frozen=True)
class Route:
    medium: str
    as_processes: bool
    transport: str = ""  # For SHARDWISE_GPU_TRANSPORT.
    as_hosts: bool = False  # Each process counts as a host of its own.
    obstacle: str | None = None  # Why it cannot run here.
    must_be_direct: bool = False  # The engine takes host memory if this medium fails its test at load.
    must_spin: bool = False  # Ranks with a card each wait inside kernels, unless that has failed its test.

    @property
    def ranks_as(self) -> str:
        return "processes" if self.as_processes else "threads"

    def variables(self, ranks: int) -> list[dict[str, str]]:
        """For each process."""
        common = {"SHARDWISE_GPU_TRANSPORT": self.transport}
        if not self.as_hosts:
            return [common] * (ranks if self.as_processes else 1)
        common |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        return [common | {"NCCL_HOSTID": f"shardwise-{rank}"} for rank in range(ranks)]


def _has_nccl(folders: Sequence[str]) -> bool:
    if any(Path(folder, _NCCL).exists() for folder in folders):
        return True
    try:
        ctypes.CDLL(_NCCL)
    except OSError:
        return False
    return True


def find_routes(placed: _core.DeviceOptions, *, has_peers: bool) -> list[Route]:
    """`has_peers` says whether the cards can map each other's memory."""
    no_torch = None if importlib.util.find_spec("torch") else 'processes need PyTorch; pip install "shardwise[torch]"'
    if not placed.on_gpu:
        return [
            Route("shared memory", False),
            Route("shared memory", True, obstacle=no_torch),
            Route("gloo", True, as_hosts=True, obstacle=no_torch),
        ]
    no_peers = None if has_peers else "the cards have no peer access"
    no_nccl = None if _has_nccl(placed.library_folders) else f"{_NCCL} is missing; a CUDA build of PyTorch brings it"
    shares_card = len(set(placed.names)) < len(placed.names)  # Which NCCL refuses within a host.
    return [
        Route("peer memory", False, obstacle=no_peers, must_be_direct=True, must_spin=not shares_card),
        Route("peer memory", True, obstacle=no_peers or no_torch, must_be_direct=True, must_spin=not shares_card),
        Route("host memory", False, "host", must_spin=not shares_card),
        Route("host memory", True, "host", obstacle=no_torch, must_spin=not shares_card),
        Route("NCCL", True, "nccl", as_hosts=shares_card, obstacle=no_torch or no_nccl),
    ]
