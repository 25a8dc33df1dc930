"""Runs the ranks of a job that has only this host.

The launcher forks, and its child starts the ranks. Whichever of the two is killed outright, the other cleans up.
"""

import dataclasses
import json
import os
import signal
import time
import traceback
from collections.abc import Sequence

from shardwise.launcher import tree
from shardwise.launcher.limits import GRACE_SECONDS, Limits
from shardwise.launcher.outcome import Outcome, failure, signalled, survivors
from shardwise.launcher.ranks import Rank

_HURRY = signal.SIGUSR1  # The child cannot count signals itself, since whoever signals by name reaches both processes.


def _wait(ranks: dict[int, int], received: list[int]) -> Outcome:
    """`ranks` gives the rank of each process."""
    running = dict(ranks)
    while running and not received:
        for process, code in tree.ended_children():
            if (rank := running.pop(process, None)) is not None and code != 0 and not received:
                return failure(f"rank {rank}", code)
        time.sleep(0.005)
    return signalled("the launcher", received[0]) if received else Outcome()


def _run_ranks(ranks: Sequence[Rank], limits: Limits, received: list[int], launcher: int) -> Outcome:
    os.setsid()  # It must outlive a SIGKILL to the launcher's group.
    tree.take_charge(received.append)
    tree.follow_parent(launcher, _HURRY)
    try:
        processes = [rank.start() for rank in ranks]
    except (OSError, ValueError) as error:
        return Outcome(1, str(error))
    by_id = {process.pid: rank for rank, process in enumerate(processes)}
    outcome = _wait(by_id, received)
    frozen = sorted(by_id[session] for session in tree.frozen_sessions() if session in by_id)
    grace = limits.grace_after(received[0]) if received else GRACE_SECONDS
    left = tree.end_descendants(grace, sessions=by_id, is_urgent=lambda: _HURRY in received)
    return outcome.after_stopping([f"rank {rank}" for rank in frozen], survivors(left, "this host"))


def _pass_signals_on(child: int, received: list[int]) -> int:
    """Until it ends. Returns how."""
    passed = 0
    while (code := dict(tree.ended_children()).get(child)) is None:
        if len(received) > passed:
            os.kill(child, _HURRY if passed else received[0])
            passed += 1
        time.sleep(0.005)
    return code


def supervise(ranks: Sequence[Rank], limits: Limits) -> Outcome:
    """Waits until all ranks have ended, one has failed, or a signal says to stop. Call it once in a process."""
    received: list[int] = []
    tree.take_charge(received.append)
    signal.signal(_HURRY, lambda number, _: received.append(number))
    launcher, (reading, writing) = os.getpid(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, json.dumps(dataclasses.asdict(_run_ranks(ranks, limits, received, launcher))).encode())
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)
    code = _pass_signals_on(child, received)
    tree.end_descendants(0)
    with os.fdopen(reading, "rb") as pipe:
        return Outcome(**json.loads(report)) if (report := pipe.read()) else failure("the ranks' supervisor", code)
