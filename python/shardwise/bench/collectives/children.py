"""Runs tasks in child processes, so that one which hangs or crashes fails alone.

Each child is Python with the arguments in `program`, and calls `serve`. Several children are the ranks of a job.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise.errors import Error
from shardwise.launcher.sockets import reserved_port

Note = dict[str, Any]

_POLL_SECONDS = 0.02
_LOOPBACK = "127.0.0.1"


@dataclass
class Outcome:
    notes: list[list[Note]] = field(default_factory=list)  # What the task yielded, for each process.
    problem: str | None = None


def serve(perform: Callable[[Note], Iterator[Note]]) -> None:
    """A child's main function. Each note shows the parent that it is alive, and None that a task has ended."""
    with Path(sys.argv[-2]).open("a", buffering=1) as out:
        try:
            for task in json.loads(sys.argv[-1]):
                for note in perform(task):
                    print(json.dumps(note), file=out)
                print(json.dumps(None), file=out)
        except Error as error:
            sys.exit(str(error))


class _Child:
    def __init__(
        self, program: Sequence[str], tasks: Sequence[Note], variables: Mapping[str, str], files: Path
    ) -> None:
        self._notes, self._log = files.with_suffix(".notes"), files.with_suffix(".log")
        self._notes.touch()
        with self._log.open("w") as log:
            command = [sys.executable, *program, str(self._notes), json.dumps(tasks)]
            self.process = subprocess.Popen(
                command, env={**os.environ, **variables}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def progress(self) -> int:
        return self._notes.stat().st_size

    def notes(self) -> list[list[Note]]:
        """For each task that has ended, and then for the next."""
        tasks: list[list[Note]] = [[]]
        for line in self._notes.read_text().split("\n")[:-1]:
            if (note := json.loads(line)) is None:
                tasks.append([])
            else:
                tasks[-1].append(note)
        return tasks

    def failure(self) -> str | None:
        if not (status := self.process.poll()):
            return None
        lines = self._log.read_text(errors="replace").strip().splitlines()
        if status > 0:
            return lines[-1] if lines else f"exit status {status}"
        return f"crashed ({signal.strsignal(-status)})" + (f" after: {lines[-1]}" if lines else "")

    def end(self) -> None:
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process can be stuck inside a driver.
            self.process.wait(10)


def _watch(children: Sequence[_Child], deadline: float) -> str | None:
    """Waits until all have ended, one has failed, or none has made progress for `deadline` seconds."""
    progress, since = 0, time.monotonic()
    while True:
        running = any(child.process.poll() is None for child in children)
        # A crash is a cause, and the other ranks' errors are its effect.
        for rank, child in sorted(enumerate(children), key=lambda entry: entry[1].process.poll() or 0):
            if failure := child.failure():
                return f"process {rank}: {failure}" if len(children) > 1 else failure
        if not running:
            return None
        if (now := sum(child.progress() for child in children)) > progress:
            progress, since = now, time.monotonic()
        elif time.monotonic() - since > deadline:
            return f"hung: no progress for {deadline:g} s"
        time.sleep(_POLL_SECONDS)


def _run_job(
    program: Sequence[str], tasks: Sequence[Note], variables: Sequence[Mapping[str, str]], deadline: float
) -> list[Outcome]:
    """The outcomes up to the first failure. One while the processes exit counts for the last task."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwise-")))
        port = stack.enter_context(reserved_port(_LOOPBACK, None, []))
        common = {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port), "WORLD_SIZE": str(len(variables))}
        children = []
        for rank, own in enumerate(variables):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(len(variables))}
            children.append(_Child(program, tasks, {**common, **place, **own}, folder / str(rank)))
            stack.callback(children[-1].end)
        problem = _watch(children, deadline)
        notes = [child.notes() for child in children]
    outcomes = [Outcome(list(by_process)) for by_process in zip(*notes, strict=False)]
    if problem is None and len(outcomes) <= len(tasks):
        problem = "a process ended before its work was done"
    del outcomes[len(tasks) :]
    outcomes[-1].problem = problem
    return outcomes


def run_tasks(
    program: Sequence[str], tasks: Sequence[Note], variables: Sequence[Mapping[str, str]], deadline: float
) -> list[Outcome]:
    """In a process for each entry of `variables`. Tasks share processes, and those after a failure get new ones."""
    outcomes: list[Outcome] = []
    while len(outcomes) < len(tasks):
        outcomes += _run_job(program, tasks[len(outcomes) :], variables, deadline)
    return outcomes
