"""What each rank of a host runs: its command, variables, cores and log."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shardwise import _core
from shardwise.errors import NotFoundError
from shardwise.launcher import tree
from shardwise.launcher.slots import Slots, share_cores

_SHIM = Path(__file__).with_name("shim")


@dataclass(frozen=True)
class Script:
    """The part of the command line that is the same for every rank."""

    command: list[str]
    module: bool
    no_python: bool
    no_local_rank: bool
    bind_cores: bool
    core_list: str | None
    log_prefix: str | None

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "Script":
        logs = None if flags.enable_each_rank_log in (None, "None") else Path(flags.enable_each_rank_log)
        return cls(
            command=flags.command,
            module=flags.module,
            no_python=flags.no_python,
            no_local_rank=flags.no_local_rank,
            bind_cores=bool(flags.bind_cores_to_rank or flags.bind_core_list),
            core_list=flags.bind_core_list,
            log_prefix=str(logs / time.strftime("%Y%m%d%H%M%S")) if logs else None,
        )


@dataclass(frozen=True)
class Rank:
    number: int
    command: list[str]
    variables: dict[str, str]
    cpus: list[int] | None
    log: str | None

    def start(self) -> "subprocess.Popen[bytes]":
        with Path(self.log).open("ab") if self.log else contextlib.nullcontext() as log:
            return tree.start(self.command, cpus=self.cpus, env=self.variables, stdout=log, stderr=log)


class HostRanks:
    """The ranks of this host. The constructor checks all that can be checked before a rank starts."""

    def __init__(self, script: Script, slots: Slots, *, node: int = 0, nodes: int = 1) -> None:
        if not (script.module or script.no_python or os.path.exists(script.command[0])):  # noqa: PTH110 - odd names
            raise NotFoundError(f"there is no script {script.command[0]}; give its path, or add --module")
        self._script, self.slots = script, slots
        self._cores = share_cores(script.core_list, slots.count) if script.bind_cores else None
        if script.log_prefix:
            Path(script.log_prefix).parent.mkdir(parents=True, exist_ok=True)

        size = str(slots.count)
        self._variables = {"LOCAL_SIZE": size, "LOCAL_WORLD_SIZE": size}
        self._variables.update(CROSS_RANK=str(node), CROSS_SIZE=str(nodes))
        if slots.gpus:
            self._variables["CUDA_VISIBLE_DEVICES"] = ",".join(slots.gpus)
        if self._cores:
            self._variables["OMP_NUM_THREADS"] = str(len(self._cores[0]))
        elif slots.count > 1 and "OMP_NUM_THREADS" not in os.environ:
            self._variables["OMP_NUM_THREADS"] = str(max(_core.host_cores() // slots.count, 1))

    def ranks(self, inherited: Mapping[str, str], address: str, port: int, *, first: int, total: int) -> list[Rank]:
        """Numbered from `first`, in a job of `total` ranks that meet at `address` and `port`."""
        common = dict(inherited, **self._variables, WORLD_SIZE=str(total), MASTER_ADDR=address, MASTER_PORT=str(port))
        return [self._rank(common, first + local_rank, local_rank) for local_rank in range(self.slots.count)]

    def _rank(self, common: Mapping[str, str], number: int, local_rank: int) -> Rank:
        script, variables = self._script, dict(common, RANK=str(number), LOCAL_RANK=str(local_rank))
        if script.no_python:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SHIM), variables.get("PYTHONPATH")]))
        python = [sys.executable, "-u", str(_SHIM / "shardwise_rank.py"), *["-m"] * script.module]
        command = [
            *([] if script.no_python else python),
            script.command[0],
            *([] if script.no_local_rank else [f"--local_rank={local_rank}"]),
            *script.command[1:],
        ]
        log = f"{script.log_prefix}_rank{number}.log" if script.log_prefix else None
        return Rank(number, command, variables, self._cores[local_rank] if self._cores else None, log)
