"""Leads the agents of a job's hosts from their arrival to their end. `line.py` shows the conversation."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import shardwise
from shardwise.distributed.interfaces import is_loopback
from shardwise.launcher.console import Console
from shardwise.launcher.hostfile import Host
from shardwise.launcher.limits import GRACE_SECONDS, Limits
from shardwise.launcher.line import Inbox, Line, Message
from shardwise.launcher.orders import Orders
from shardwise.launcher.outcome import Outcome, signalled
from shardwise.launcher.slots import Slots

_ANSWER_SECONDS = 10  # Beyond the grace, for a launcher that has been told to stop.


class _StopError(Exception):
    def __init__(self, outcome: Outcome, grace: float = GRACE_SECONDS) -> None:
        self.outcome, self.grace = outcome, grace


class Conductor:
    def __init__(self, hosts: Sequence[Host], limits: Limits, inbox: Inbox, console: Console) -> None:
        self._hosts, self._limits, self._inbox, self._console = hosts, limits, inbox, console
        self._nodes: dict[Line, int] = {}
        self._lost: dict[Line, str] = {}
        self._ranks: list[range] = []  # By node, once they have been started.
        self._signals = 0
        self._give_up_at = math.inf
        self._late_problem: str | None = None

    def run(
        self, orders: Sequence[Orders | None], *, address: str | None, patience: float, on_met: Callable[[], object]
    ) -> Outcome:
        """An agent whose `orders` are None has its own. All must join within `patience` seconds."""
        try:
            self._meet(patience)
            on_met()
            for line, node in self._nodes.items():
                line.send("orders", **(dataclasses.asdict(own) if (own := orders[node]) else {}))
            self._start(self._gather("ready"), address)
            self._gather("done")
        except _StopError as stop:
            return self._stop(stop.outcome, stop.grace)
        return self._stop(Outcome(), GRACE_SECONDS)

    @property
    def has_all_hosts(self) -> bool:
        return not self._lost and len(self._nodes) == len(self._hosts)

    def _tell_all(self, kind: str, **body: Any) -> None:
        for line in self._nodes:
            line.send(kind, **body)

    def _note(self, message: Message) -> None:
        """What counts at any time."""
        if message.kind == "lost" and message.line:
            node = self._nodes[message.line]
            ranks = f" ({_numbers(self._ranks[node])})" if self._ranks else ""
            self._lost[message.line] = f"lost touch with {self._hosts[node].name}{ranks}: {message.body['reason']}"
        elif message.kind == "signal":
            self._signals += 1
            grace = self._limits.grace_after(message.body["number"]) if self._signals == 1 else 0
            self._give_up_at = min(self._give_up_at, time.monotonic() + grace + _ANSWER_SECONDS)
        if message.kind == "hurry" or (message.kind == "signal" and self._signals > 1):
            self._tell_all("stop", grace=0)

    def _next(self) -> Message:
        """Raises if the message ends the job."""
        message = self._inbox.take()
        self._note(message)
        body = message.body
        if message.kind == "failed":
            raise _StopError(Outcome(body.get("status", 1), body["problem"]), body.get("grace", GRACE_SECONDS))
        if message.kind == "lost" and message.line:
            raise _StopError(Outcome(1, self._lost[message.line]))
        if message.kind == "signal":
            raise _StopError(signalled("the launcher", body["number"]), self._limits.grace_after(body["number"]))
        return message

    def _gather(self, kind: str) -> list[dict[str, Any]]:
        """One such message from each agent, by node."""
        bodies: dict[int, dict[str, Any]] = {}
        while len(bodies) < len(self._hosts):
            message = self._next()
            if message.kind == kind and message.line:
                bodies[self._nodes[message.line]] = message.body
        return [bodies[node] for node in range(len(self._hosts))]

    def _meet(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while missing := [host.name for node, host in enumerate(self._hosts) if node not in self._nodes.values()]:
            if time.monotonic() > deadline:
                problem = f"{' and '.join(missing)} did not join the job within {patience:g} s"
                raise _StopError(Outcome(1, f"{problem}; if that is too short, raise SHARDWISE_SILENCE_SECONDS"))
            if (message := self._next()).kind == "joined":
                self._admit(**message.body)

    def _admit(self, node: int, version: str, reading: int, writing: int, problem: str | None = None) -> None:
        name = self._hosts[node].name
        if not problem and node in self._nodes.values():
            problem = f"two launchers have --node_rank={node}; give each host its own"
        if not problem and version != shardwise.__version__:
            problem = f"{name} has shardwise {version}, and the launcher {shardwise.__version__}; install one version"
        self._nodes[Line(reading, writing, self._inbox, self._limits.silence)] = node
        if problem:
            raise _StopError(Outcome(1, problem))

    def _find_address(self, given: str | None, addresses: list[str], port: int, key: str) -> str:
        """One at which every host really reaches the first. It is numeric: there, its name may mean loopback."""
        first = self._hosts[0]
        candidates = [given] if given else list(dict.fromkeys([first.network_name, *addresses]))
        problems = []
        for candidate in candidates:
            self._tell_all("probe", address=candidate, port=port, key=key)
            answers = self._gather("probed")
            reached = sorted({answer["address"] for answer in answers if answer["address"]}, key=is_loopback)
            failed = [(host, answer) for host, answer in zip(self._hosts, answers, strict=True) if answer["problem"]]
            if not failed and len(reached) == 1:
                return str(reached[0])
            candidates += [address for address in reached if address not in candidates]
            problems += [f"{candidate} from {host.name}: {answer['problem']}" for host, answer in failed[:1]]
        problem = f"port {port} of {first.name} cannot be reached ({'; '.join(problems)})"
        raise _StopError(Outcome(1, f"{problem}; give a --master_addr and --master_port that every host can reach"))

    def _start(self, ready: list[dict[str, Any]], given_address: str | None) -> None:
        for host, answer in zip(self._hosts, ready, strict=True):
            self._console.warn([f"on {host.name}, {warning}" for warning in answer["warnings"]])
        meeting = ready[0]["meeting"]
        address = self._find_address(given_address, **meeting)
        for host, answer in zip(self._hosts, ready, strict=True):
            first = self._ranks[-1].stop if self._ranks else 0
            self._ranks.append(range(first, first + answer["count"]))
            where = Slots(answer["count"], answer["gpus"]).where
            self._console.say(f"starting {_numbers(self._ranks[-1])} on {where} of {host.name}")
        self._console.debug(f"the ranks meet at {address}, port {meeting['port']}")
        place = {"address": address, "port": meeting["port"]}
        self._tell_all("open store", **place)
        self._gather("store open")  # Until then the port answers probes, which would confuse a rank.
        for line, node in self._nodes.items():
            line.send("start", **place, first=self._ranks[node].start, total=self._ranks[-1].stop)

    def _await_all(self, kind: str) -> dict[Line, dict[str, Any]]:
        """From every agent that is still in touch. A failure now only follows from the first."""
        bodies: dict[Line, dict[str, Any]] = {}
        while awaited := self._nodes.keys() - bodies.keys() - self._lost.keys():
            if time.monotonic() > self._give_up_at:
                for line in awaited:
                    self._lost[line] = f"{self._hosts[self._nodes[line]].name} did not report that it had stopped"
                break
            message = self._inbox.take()
            if not (kind == "bye" and message.line in bodies):  # After that, its line may well close.
                self._note(message)
            if message.kind == kind and message.line:
                bodies[message.line] = message.body
                if kind == "bye":
                    message.line.send("hang up")
            elif message.kind == "failed" and message.line is None:
                self._late_problem = message.body["problem"]
        return bodies

    def _stop(self, cause: Outcome, grace: float) -> Outcome:
        self._tell_all("stop", grace=grace)
        stopped = self._await_all("stopped").values()

        def conclusion() -> Outcome:
            if not self._ranks:
                return cause
            frozen = [rank for body in stopped for rank in body["frozen"]]
            loose_ends = [*(end for body in stopped for end in body["loose_ends"]), *self._lost.values()]
            late = Outcome(1, self._late_problem) if self._late_problem and not cause.problem else cause
            return late.after_stopping(frozen, loose_ends)

        self._tell_all("finish", **dataclasses.asdict(conclusion()))
        self._await_all("bye")  # Output is still arriving.
        return conclusion()


def _numbers(ranks: range) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]}-{ranks[-1]}"
