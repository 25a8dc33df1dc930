"""Runs the ranks of a job that has only this host."""

import time
from collections.abc import Sequence

from shardwise.launcher import tree
from shardwise.launcher.limits import GRACE_SECONDS, Limits
from shardwise.launcher.outcome import Outcome, failure, signalled, survivors
from shardwise.launcher.ranks import Rank


def _wait(ranks: dict[int, int], received: list[int]) -> Outcome:
    """`ranks` gives the rank of each process."""
    running = dict(ranks)
    while running and not received:
        for process, code in tree.ended_children():
            if (rank := running.pop(process, None)) is not None and code != 0 and not received:
                return failure(f"rank {rank}", code)
        time.sleep(0.005)
    return signalled("the launcher", received[0]) if received else Outcome()


def supervise(ranks: Sequence[Rank], limits: Limits) -> Outcome:
    """Waits until all ranks have ended, one has failed, or a signal says to stop. Call it once in a process."""
    received: list[int] = []
    tree.take_charge(received.append)
    try:
        processes = [rank.start() for rank in ranks]
    except BaseException:
        tree.end_descendants()
        raise
    by_id = {process.pid: rank for rank, process in enumerate(processes)}
    outcome = _wait(by_id, received)
    frozen = sorted(by_id[session] for session in tree.frozen_sessions() if session in by_id)
    grace = limits.grace_after(received[0]) if received else GRACE_SECONDS
    left = tree.end_descendants(grace, sessions=by_id, is_urgent=lambda: len(received) > 1)
    return outcome.after_stopping([f"rank {rank}" for rank in frozen], survivors(left, "this host"))
