"""Starts processes, and sees to it that nothing they start outlives this one."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.launcher.limits import GRACE_SECONDS

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # For prctl.
_DYING_SECONDS = 60  # Unmapping a large model takes a while. Past this, a process is stuck in a driver.
_prctl = ctypes.CDLL(None).prctl


@dataclass(frozen=True)
class _Process:
    id: int
    session: int
    is_frozen: bool


def become_reaper(on_signal: Callable[[int], object]) -> None:
    """From now on orphans become children of this process, and signals that would end it go to `on_signal`."""
    _prctl(_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in _STOP_SIGNALS:
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda got, _: on_signal(got))


def python_main(module: str) -> list[str]:
    """The command that calls a module's `main`. With -m, a secrets.py in the working folder would hide Python's own."""
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()",
    ]


def start(
    command: Sequence[str], *, cpus: Sequence[int] | None = None, orphaned: int = signal.SIGKILL, **options: Any
) -> "subprocess.Popen[bytes]":
    """Starts a child that gets the signal `orphaned` if this process is killed outright. For the main thread only."""
    parent = os.getpid()

    def prepare() -> None:
        _prctl(_SET_PARENT_DEATH_SIGNAL, orphaned)
        if os.getppid() != parent:
            os._exit(1)
        if cpus:
            os.sched_setaffinity(0, cpus)

    # A session of its own keeps the terminal's Ctrl-C for us.
    return subprocess.Popen(command, start_new_session=True, preexec_fn=prepare, **options)


def ended_children() -> Iterator[tuple[int, int]]:
    """Reaps the children that have ended. Gives each one's id, and its exit status or minus the signal."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0] != 0:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0] != 0:
            pass
    except ChildProcessError:
        return False
    return True


def _descendants() -> list[_Process]:
    children: dict[int, list[_Process]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208 - glob fails if a process ends meanwhile
        with contextlib.suppress(OSError, ValueError):  # The process has just ended.
            state, parent, _, session, *_ = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(parent), []).append(_Process(int(name), int(session), state in (b"T", b"t")))
    found = children.pop(os.getpid(), [])
    for process in found:
        found += children.pop(process.id, [])
    return found


def frozen_sessions() -> set[int]:
    """A session has the id of the process that `start` made."""
    return {process.session for process in _descendants() if process.is_frozen}


def _send(process: _Process, *numbers: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        for number in numbers:
            os.kill(process.id, number)


def end_descendants(
    grace: float = GRACE_SECONDS,
    *,
    sessions: Collection[int] = (),
    is_urgent: Callable[[], bool] = lambda: False,
) -> list[int]:
    """SIGTERM, once each, and SIGKILL after `grace` seconds or when `is_urgent`. Returns the processes that survive.

    A grace beyond the usual is for the `sessions` to finish their work, and lasts only as long as they do.
    """
    started, killed_at = time.monotonic(), None
    asked: set[int] = set()
    while _has_children():  # Orphans become our children, so once there are no children there is no descendant.
        left, now = _descendants(), time.monotonic()
        is_draining = grace > GRACE_SECONDS and any(process.session in sessions for process in left)
        if killed_at is None and (
            is_urgent() or now - started >= (grace if is_draining else min(grace, GRACE_SECONDS))
        ):
            killed_at = now
        if killed_at is not None:
            if now - killed_at > _DYING_SECONDS:
                return [process.id for process in left]
            for process in left:
                _send(process, signal.SIGKILL)
        elif not (is_draining and asked):  # What a rank starts in order to finish its work is left alone.
            for process in left:
                if process.id not in asked:
                    asked.add(process.id)
                    _send(process, signal.SIGTERM, signal.SIGCONT)
        time.sleep(0.02)
    return []
