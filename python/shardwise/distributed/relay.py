"""Carries the engine's messages between hosts, over a gloo group of the job.

Every wait here is on one named rank, so that a failure can name it. gloo's own deadlines are never used, since they
close every connection, and healthy ranks would then blame each other.
"""

import atexit
import collections
import contextlib
import struct
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from shardwise import _core
from shardwise._core import FailureKind as Kind

_DATA, _NEWS, _NEVER_SENT = range(3)  # Tags.
_FOREVER = timedelta(days=36_500)
_NOTE = struct.Struct("<BQ1015s")  # The kind of failure, the rounds, the reason. No reason means "still here".
_FAREWELL_SECONDS = 1


def _tensors(memory: Any) -> list[torch.Tensor]:
    return [torch.frombuffer(memory, dtype=torch.uint8)]


def _start(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="shardwise-network", daemon=True)
    thread.start()
    return thread


class GlooRelay:
    """Its threads end when the relay's rank leaves its process group."""

    def __init__(self, relay: _core.Relay, group: Any, timeout: float) -> None:
        self._relay, self._group, self._timeout = relay, group, timeout
        self._others = [rank for rank in range(group.size()) if rank != group.rank()]
        self._heard = dict.fromkeys(self._others, time.monotonic())
        self._notes: collections.deque[Any] = collections.deque(maxlen=16 * len(self._others))  # On their way.
        self._listeners = [_start(self._listen, rank) for rank in self._others]
        self._worker = _start(self._carry)
        atexit.register(self._stop)  # A thread that is still inside PyTorch would abort the process as it exits.
        self._heartbeat = _start(self._send_heartbeats)

    def _stop(self) -> None:
        self._relay.leave()
        self._heartbeat.join(3 * _FAREWELL_SECONDS)

    def _lose(self, rank: int) -> None:
        self._relay.report(Kind.LOST, f"the process of rank {rank} has ended or cannot be reached; see its output", 0)

    def _carry(self) -> None:
        relay, rank = self._relay, 0
        try:
            while relay.next_round():
                works = []
                for memory_for, start in ((relay.incoming, self._group.recv), (relay.outgoing, self._group.send)):
                    for rank in self._others:
                        if (memory := memory_for(rank)) is not None:
                            works.append((rank, start(_tensors(memory), rank, _DATA)))
                for rank, work in works:
                    relay.awaits(rank)
                    work.wait(_FOREVER)
                relay.deliver()
        except RuntimeError:
            self._listeners[self._others.index(rank)].join(_FAREWELL_SECONDS)  # It may have said why.
            self._lose(rank)

    def _listen(self, rank: int) -> None:
        note = bytearray(_NOTE.size)
        try:
            while not any(note):
                self._heard[rank] = time.monotonic()
                self._group.recv(_tensors(note), rank, _NEWS).wait(_FOREVER)
        except RuntimeError:
            self._lose(rank)
        else:
            kind, rounds, reason = _NOTE.unpack(note)
            self._relay.report(Kind(kind), reason.rstrip(b"\0").decode(errors="replace"), rounds)

    def _tell_all(self, kind: int = 0, reason: bytes = b"", rounds: int = 0) -> None:
        note = _tensors(bytearray(_NOTE.pack(kind, rounds, reason)))
        for rank in self._others:
            with contextlib.suppress(RuntimeError):  # Its listener reports that.
                self._notes.append(self._group.send(note, rank, _NEWS))

    def _send_heartbeats(self) -> None:
        """Heartbeats show who is frozen or cut off even while the engine waits elsewhere, as inside NCCL."""
        beat = self._timeout / 4
        while True:
            rank = min(self._heard, key=self._heard.__getitem__)
            if (left := self._heard[rank] + self._timeout - time.monotonic()) <= 0:
                advice = "it is frozen or cut off, and if it is only slow, set a larger timeout"
                self._relay.report(Kind.TIMEOUT, f"rank {rank} has been silent for {self._timeout:g} s; {advice}", 0)
            if failure := self._relay.wait_for_failure(min(beat, left)):
                break
            self._tell_all()
        self._tell_all(*failure)
        self._relay.wait_until_left()
        self._hang_up()
        atexit.unregister(self._stop)

    def _hang_up(self) -> None:
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for listener in self._listeners:  # Each rank answers our farewell with its own.
            listener.join(max(deadline - time.monotonic(), 0))
        for rank in self._others:
            with contextlib.suppress(RuntimeError):
                self._group.recv(_tensors(bytearray(1)), rank, _NEVER_SENT).wait(timedelta(milliseconds=1))
        for thread in (*self._listeners, self._worker):
            thread.join()
        self._notes.clear()
        self._group = None
