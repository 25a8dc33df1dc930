"""The connection between the launcher and the agent on one host: JSON messages, and a heartbeat.

    coordinator                       agent
    job spec                   ->
                               <-     ready     How many ranks it has. The first host adds its addresses and port.
    probe                      ->               Can the first host be reached at this address?
                               <-     probed
    open store                 ->               The first host starts the store of torch.distributed.
                               <-     store open
    start                      ->               The number of its first rank, and how many the job has.
                               <-     done      All its ranks have exited with 0.
    stop                       ->               At any time, and again to shorten the grace.
                               <-     stopped
    finish                     ->               How the job ended.
                               <-     bye       After the last of the output.
    disconnect                 ->               The agent waits for this, since its exit could cut off its output.

At any time the agent may send `output`, `failed`, or `kill` if it has had a second signal itself.
"""

import base64
import contextlib
import json
import os
import queue
import select
import threading
from dataclasses import dataclass, field
from typing import Any

import shardwise

_HEARTBEAT_SECONDS = 0.5
_GREETING = b"shardwise agent "


@dataclass(frozen=True)
class Message:
    kind: str
    body: dict[str, Any] = field(default_factory=dict)
    connection: "Connection | None" = None  # None for a message from within this process.


class Inbox:
    """Where connections, threads and signal handlers leave messages for the main thread."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def post(self, kind: str, sender: "Connection | None" = None, /, **body: Any) -> None:
        self._messages.put(Message(kind, body, sender))

    def take(self, timeout: float = 0.1) -> Message:
        """Gives `nothing` after the timeout. Keep it short: a signal to another thread does not end the wait."""
        try:
            return self._messages.get(timeout=timeout)
        except queue.Empty:
            return Message("nothing")


def greeting(**facts: Any) -> bytes:
    """An agent's first message, with a prefix that sets it apart from whatever a login prints."""
    return _GREETING + json.dumps({"version": shardwise.__version__, **facts}).encode() + b"\n"


def split_greeting(text: bytes) -> tuple[bytes, dict[str, Any] | None]:
    """The text before a greeting, and the greeting's facts if there is one."""
    before, found, facts = text.partition(_GREETING + b"{")
    with contextlib.suppress(ValueError):
        if found:
            return before, json.loads(b"{" + facts)
    return text, None


def write_all(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:  # Another program that shares the descriptor has made it non-blocking.
            _wait_for(descriptor, select.POLLOUT, None)


def _wait_for(descriptor: int, event: int, seconds: float | None) -> bool:
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(None if seconds is None else seconds * 1000))


class Connection:
    """Posts what it receives to `inbox`, and last of all `lost`. It lasts as long as the process."""

    _printing = threading.Lock()

    def __init__(self, reading: int, writing: int, inbox: Inbox, silence: float) -> None:
        self._reading, self._writing, self._inbox, self._silence = reading, writing, inbox, silence
        self._outbox: queue.Queue[bytes] = queue.Queue()
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    @property
    def descriptors(self) -> tuple[int, int]:
        return self._reading, self._writing

    def send(self, kind: str, /, **body: Any) -> None:
        """Never waits. JSON's escapes carry even arguments that are not valid UTF-8."""
        self._outbox.put(json.dumps([kind, body]).encode() + b"\n")

    def send_output(self, stream: int, data: bytes) -> None:
        """Waits until the data is sent, so that a slow reader slows the ranks, as a pipe would."""
        self.send("output", stream=stream, data=base64.b64encode(data).decode())
        self._outbox.join()

    def _write(self) -> None:
        while True:
            try:
                data = self._outbox.get(timeout=_HEARTBEAT_SECONDS)
            except queue.Empty:
                self._outbox.put(b"\n")
                continue
            with contextlib.suppress(OSError):  # The reading thread reports a broken connection.
                write_all(self._writing, data)
            self._outbox.task_done()

    def _read(self) -> None:
        reason, rest = f"nothing came for {self._silence:g} s", b""
        try:
            while _wait_for(self._reading, select.POLLIN, self._silence):
                if not (data := os.read(self._reading, 1 << 16)):
                    reason = "the connection closed"
                    break
                *texts, rest = (rest + data).split(b"\n")
                for text in filter(None, texts):
                    self._deliver(*json.loads(text))
        except OSError as error:
            reason = str(error.strerror).lower()
        except (ValueError, TypeError, KeyError):
            reason = "another program wrote into the connection"
        self._inbox.post("lost", self, reason=reason)

    def _deliver(self, kind: str, body: dict[str, Any]) -> None:
        if kind != "output":
            self._inbox.post(kind, self, **body)
            return
        try:
            with self._printing:
                write_all(1 if body["stream"] == 1 else 2, base64.b64decode(body["data"]))
        except OSError as error:
            self._inbox.post("failed", problem=f"the ranks' output cannot be written ({error.strerror})")
