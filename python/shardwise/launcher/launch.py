"""From the launcher's flags to running ranks."""

import argparse
import contextlib
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwise import _core
from shardwise.errors import ConfigError, NotFoundError
from shardwise.launcher.flags import read_flags
from shardwise.launcher.slots import Slots, choose_slots, share_cores
from shardwise.launcher.supervisor import Rank, supervise

_SHIM = Path(__file__).with_name("shim")


@contextlib.contextmanager
def _reserved_port(wanted: int | None, warn: list[str]) -> Iterator[int]:
    """Holds a port for the whole job, so that no other launcher takes it before rank 0 listens on it."""
    if wanted is not None and not 0 <= wanted < 65536:
        raise ConfigError(f"--master_port={wanted} is no port; omit it to get a free one")
    with socket.socket() as holder:
        try:
            holder.bind(("127.0.0.1", wanted or 0))
        except OSError as error:
            holder.bind(("127.0.0.1", 0))
            warn.append(f"port {wanted} cannot be used ({error.strerror}), so this job takes {holder.getsockname()[1]}")
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Set after binding, it lets only rank 0 in.
        yield holder.getsockname()[1]


@contextlib.contextmanager
def _pid_file() -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"{os.getpid()}.deepspeed")
    path.unlink(missing_ok=True)
    with path.open("x") as file:
        file.write(str(os.getpid()))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _command(flags: argparse.Namespace, rank: int) -> list[str]:
    script, *rest = flags.command
    python = [sys.executable, "-u", str(_SHIM / "shardwise_rank.py"), *["-m"] * flags.module]
    return [
        *([] if flags.no_python else python),
        script,
        *([] if flags.no_local_rank else [f"--local_rank={rank}"]),
        *rest,
    ]


def _ranks(flags: argparse.Namespace, slots: Slots, port: int) -> list[Rank]:
    size = str(slots.count)
    common = dict(os.environ, WORLD_SIZE=size, LOCAL_SIZE=size, LOCAL_WORLD_SIZE=size, CROSS_RANK="0", CROSS_SIZE="1")
    common.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    common.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # An outer torchrun's store is not this job's.
    if slots.gpus:
        common["CUDA_VISIBLE_DEVICES"] = ",".join(slots.gpus)
    if flags.no_python:
        common["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SHIM), common.get("PYTHONPATH")]))
    cores = share_cores(flags.bind_core_list, slots.count) if flags.bind_cores_to_rank or flags.bind_core_list else None
    if cores:
        common["OMP_NUM_THREADS"] = str(len(cores[0]))
    elif slots.count > 1:
        common.setdefault("OMP_NUM_THREADS", str(max(_core.host_cores() // slots.count, 1)))

    logs = None if flags.enable_each_rank_log in (None, "None") else Path(flags.enable_each_rank_log)
    if logs:
        logs.mkdir(parents=True, exist_ok=True)
    started = time.strftime("%Y%m%d%H%M%S")
    return [
        Rank(
            _command(flags, rank),
            dict(common, RANK=str(rank), LOCAL_RANK=str(rank)),
            cores[rank] if cores else None,
            logs / f"{started}_rank{rank}.log" if logs else None,
        )
        for rank in range(slots.count)
    ]


def launch(words: Sequence[str]) -> int:
    """Returns the exit status: that of the first rank to fail."""
    flags = read_flags(words)
    if not (flags.module or flags.no_python or os.path.exists(flags.command[0])):  # noqa: PTH110 - odd names
        raise NotFoundError(f"there is no script {flags.command[0]}; give its path, or add --module")
    warnings: list[str] = []
    slots = choose_slots(flags, warnings)
    with (
        _reserved_port(flags.master_port, warnings) as port,
        _pid_file() if flags.save_pid else contextlib.nullcontext(),
    ):
        ranks = _ranks(flags, slots, port)
        if not flags.quiet and flags.log_level in ("debug", "info", "warning"):
            for warning in warnings:
                print(f"warning: {warning}", file=sys.stderr)
        if not flags.quiet and flags.log_level in ("debug", "info"):
            where = f"GPU{'s' * (slots.count > 1)} {','.join(slots.gpus)}" if slots.gpus else "the CPU"
            print(
                f"shardwise: starting {slots.count} rank{'s' * (slots.count > 1)} on {where}",
                file=sys.stderr,
                flush=True,
            )
        outcome = supervise(ranks)
    if outcome.problem:
        print(f"error: {outcome.problem}; all ranks have been stopped", file=sys.stderr)
    return outcome.status
