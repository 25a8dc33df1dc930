"""The supervisor: the process that starts the ranks of one host, watches them, and ends them.

Its parent is the launcher, or in a job on several hosts the agent. Whichever of the two processes is killed outright,
the other cleans up.
"""

import contextlib
import multiprocessing.connection
import os
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.launcher import tree
from shardwise.launcher.connection import Inbox
from shardwise.launcher.limits import GRACE_SECONDS, Limits
from shardwise.launcher.outcome import Outcome, failure, signalled, survivors
from shardwise.launcher.ranks import Rank

_POLL_SECONDS = 0.005


class Supervisor:
    """Forks the supervisor, and is the parent's handle on it. The parent must have called `tree.become_reaper`.

    `inbox` gets `ranks done` when all ranks have exited with 0, `ranks failed` when the job cannot go on, and last of
    all `ranks stopped`. After a failure the supervisor stops the ranks by itself, and otherwise waits for `stop`.
    """

    def __init__(
        self,
        ranks: Sequence[Rank],
        limits: Limits,
        inbox: Inbox,
        *,
        host: str | None = None,
        redirects: Mapping[int, int] | None = None,
    ) -> None:
        """`host` is for messages. In the supervisor, each descriptor in `redirects` becomes a copy of its value."""
        self._inbox, self._host = inbox, host
        self._pipe, child_end = multiprocessing.connection.Pipe()
        self._process = os.fork()
        if self._process == 0:
            try:
                self._pipe.close()
                for descriptor, source in (redirects or {}).items():
                    os.dup2(source, descriptor)
                _Child(child_end, limits, host).run(ranks)
                os._exit(0)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        child_end.close()
        threading.Thread(target=self._forward_reports, daemon=True).start()

    def stop(self, grace: float) -> None:
        """The first call sets the seconds from SIGTERM to SIGKILL. A later call with 0 cuts them short."""
        with contextlib.suppress(OSError):
            self._pipe.send(grace)

    def _forward_reports(self) -> None:
        kind = None
        try:
            while kind != "ranks stopped":
                kind, body = self._pipe.recv()
                self._inbox.post(kind, **body)
        except (EOFError, OSError):
            code = os.waitstatus_to_exitcode(os.waitpid(self._process, 0)[1])
            outcome = failure(_on("the ranks' supervisor", self._host), code)
            self._inbox.post("ranks failed", outcome=outcome, grace=GRACE_SECONDS)
            self._inbox.post("ranks stopped", frozen=[], cleanup_errors=survivors(tree.end_descendants(0), self._host))


def _on(who: str, host: str | None) -> str:
    return f"{who} on {host}" if host else who


class _Child:
    """The supervisor's side of the fork."""

    def __init__(
        self, pipe: "multiprocessing.connection.Connection[Any, Any]", limits: Limits, host: str | None
    ) -> None:
        self._pipe, self._limits, self._host = pipe, limits, host
        self._signals: list[int] = []
        self._names: dict[int, str] = {}  # Of the ranks, by process id, which is also the id of the rank's session.

    def run(self, ranks: Sequence[Rank]) -> None:
        os.setsid()  # The supervisor must outlive a SIGKILL to its parent's process group.
        tree.become_reaper(self._signals.append)
        processes = []  # A Popen that is dropped may reap its process, and the status would be lost.
        for rank in ranks:
            name = _on(f"rank {rank.number}", self._host)
            try:
                processes.append(rank.start())
            except (OSError, ValueError) as error:
                grace = self._fail(Outcome(1, f"{name} could not be started: {error}"))
                break
            self._names[processes[-1].pid] = name
        else:
            grace = self._watch()
        sessions = tree.frozen_sessions()
        frozen = [name for process, name in self._names.items() if process in sessions]
        left = tree.end_descendants(grace, sessions=self._names, is_urgent=lambda: self._ordered_grace() == 0)
        self._report("ranks stopped", frozen=frozen, cleanup_errors=survivors(left, self._host))

    def _watch(self) -> float:
        """Returns the grace, once the ranks are to be stopped."""
        running = set(self._names)
        while not self._signals:
            if (grace := self._ordered_grace(_POLL_SECONDS)) is not None:
                return grace
            for process, code in tree.ended_children():
                if process in running and not self._signals:  # The same signal may have ended the rank.
                    if code != 0:
                        return self._fail(failure(self._names[process], code))
                    running.remove(process)
                    if not running:
                        self._report("ranks done")
        number = self._signals[0]  # Only the parent counts signals, since one that is sent by name reaches both.
        return self._fail(signalled(_on("the launcher", self._host), number), self._limits.grace_after(number))

    def _ordered_grace(self, timeout: float = 0) -> float | None:
        """From the parent's next `stop`, if there is one. A parent that has died leaves no grace."""
        try:
            return float(self._pipe.recv()) if self._pipe.poll(timeout) else None
        except (EOFError, OSError):
            return 0

    def _fail(self, outcome: Outcome, grace: float = GRACE_SECONDS) -> float:
        self._report("ranks failed", outcome=outcome, grace=grace)
        return grace

    def _report(self, kind: str, **body: Any) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send((kind, body))
