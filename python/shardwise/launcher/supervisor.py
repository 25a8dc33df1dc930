"""Runs the ranks' processes, and sees to it that nothing they started outlives them."""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_GRACE_SECONDS = 3
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # For prctl.


@dataclass(frozen=True)
class Rank:
    command: Sequence[str]
    variables: Mapping[str, str]
    cpus: Sequence[int] | None = None
    log: Path | None = None


@dataclass(frozen=True)
class Outcome:
    status: int = 0
    problem: str | None = None


def _prepare_child(prctl: Any, launcher: int, cpus: Sequence[int] | None) -> None:
    prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # For a launcher that is killed outright.
    if os.getppid() != launcher:
        os._exit(1)
    if cpus:
        os.sched_setaffinity(0, cpus)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            parent = int(path.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.parent.name))
    found = [os.getpid()]
    for process in found:
        found += children.pop(process, [])
    return found[1:]


def _reap() -> bool:
    """Whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0] != 0:
            pass
    except ChildProcessError:
        return False
    return True


def _end_descendants() -> None:
    """Orphans become our children, so once there are no children there is nobody."""
    deadline, asked = time.monotonic() + _GRACE_SECONDS, set()
    while _reap():
        is_late = time.monotonic() > deadline
        for process in _descendants():
            if is_late or process not in asked:
                asked.add(process)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL if is_late else signal.SIGTERM)
        time.sleep(0.02)


def _failure(rank: int, code: int) -> Outcome:
    if code > 0:
        return Outcome(code, f"rank {rank} exited with status {code}")
    hint = ", as happens when the host runs out of memory" if code == -signal.SIGKILL else ""
    return Outcome(256 + code, f"rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}){hint}")


def _wait(running: dict[int, int], received: list[int]) -> Outcome:
    """`running` gives the rank of each process."""
    while running and not received:
        process, status = os.waitpid(-1, os.WNOHANG)
        if process == 0:
            time.sleep(0.005)
        elif (rank := running.pop(process, None)) is not None and status != 0:
            return _failure(rank, os.waitstatus_to_exitcode(status))
    return Outcome(1, f"the launcher got {signal.Signals(received[0]).name}") if received else Outcome()


def supervise(ranks: Sequence[Rank]) -> Outcome:
    """Waits until all ranks have ended, one has failed, or a signal says to stop. Call it once in a process."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_CHILD_SUBREAPER, 1)
    received: list[int] = []
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in _STOP_SIGNALS:
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda got, _: received.append(got))
    processes = []
    try:
        for rank in ranks:
            with rank.log.open("ab") if rank.log else contextlib.nullcontext() as log:
                # A session of its own keeps the terminal's Ctrl-C for the launcher.
                processes.append(
                    subprocess.Popen(
                        rank.command,
                        env=rank.variables,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                        preexec_fn=functools.partial(_prepare_child, prctl, os.getpid(), rank.cpus),
                    )
                )
        return _wait({process.pid: index for index, process in enumerate(processes)}, received)
    finally:
        _end_descendants()
