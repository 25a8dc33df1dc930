"""Takes the agents of a job's hosts from joining to exit. `connection.py` shows the protocol."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import shardwise
from shardwise.distributed.interfaces import is_loopback
from shardwise.launcher.connection import Connection, Inbox, Message
from shardwise.launcher.console import Console
from shardwise.launcher.hostfile import Host
from shardwise.launcher.job_spec import JobSpec
from shardwise.launcher.limits import GRACE_SECONDS, Limits
from shardwise.launcher.outcome import Outcome, signalled
from shardwise.launcher.slots import Slots

_ANSWER_SECONDS = 10  # Beyond the grace, for a launcher that has been told to stop.


class _StopError(Exception):
    def __init__(self, outcome: Outcome, grace: float = GRACE_SECONDS) -> None:
        self.outcome, self.grace = outcome, grace


class Coordinator:
    def __init__(self, hosts: Sequence[Host], limits: Limits, inbox: Inbox, console: Console) -> None:
        self._hosts, self._limits, self._inbox, self._console = hosts, limits, inbox, console
        self._nodes: dict[Connection, int] = {}
        self._lost: dict[Connection, str] = {}
        self._ranks: list[range] = []  # By node, once they have been started.
        self._signals = 0
        self._give_up_at = math.inf
        self._late_problem: str | None = None

    def run(
        self, specs: Sequence[JobSpec | None], *, address: str | None, timeout: float, on_joined: Callable[[], object]
    ) -> Outcome:
        """An agent whose entry in `specs` is None has its own. All agents must join within `timeout` seconds."""
        try:
            self._await_agents(timeout)
            on_joined()
            for connection, node in self._nodes.items():
                connection.send("job spec", **(dataclasses.asdict(own) if (own := specs[node]) else {}))
            self._start(self._gather("ready"), address)
            self._gather("done")
        except _StopError as stop:
            return self._stop(stop.outcome, stop.grace)
        return self._stop(Outcome(), GRACE_SECONDS)

    @property
    def has_all_hosts(self) -> bool:
        return not self._lost and len(self._nodes) == len(self._hosts)

    def _broadcast(self, kind: str, **body: Any) -> None:
        for connection in self._nodes:
            connection.send(kind, **body)

    def _handle_control(self, message: Message) -> None:
        """Handles the messages that apply in every phase of the job."""
        if message.kind == "lost" and message.connection:
            node = self._nodes[message.connection]
            ranks = f" ({_numbers(self._ranks[node])})" if self._ranks else ""
            self._lost[message.connection] = (
                f"lost touch with {self._hosts[node].name}{ranks}: {message.body['reason']}"
            )
        elif message.kind == "signal":
            self._signals += 1
            grace = self._limits.grace_after(message.body["number"]) if self._signals == 1 else 0
            self._give_up_at = min(self._give_up_at, time.monotonic() + grace + _ANSWER_SECONDS)
        if message.kind == "kill" or (message.kind == "signal" and self._signals > 1):
            self._broadcast("stop", grace=0)

    def _next(self) -> Message:
        """Raises if the message ends the job."""
        message = self._inbox.take()
        self._handle_control(message)
        body = message.body
        if message.kind == "failed":
            raise _StopError(Outcome(body.get("status", 1), body["problem"]), body.get("grace", GRACE_SECONDS))
        if message.kind == "lost" and message.connection:
            raise _StopError(Outcome(1, self._lost[message.connection]))
        if message.kind == "signal":
            raise _StopError(signalled("the launcher", body["number"]), self._limits.grace_after(body["number"]))
        return message

    def _gather(self, kind: str) -> list[dict[str, Any]]:
        """One such message from each agent, by node."""
        bodies: dict[int, dict[str, Any]] = {}
        while len(bodies) < len(self._hosts):
            message = self._next()
            if message.kind == kind and message.connection:
                bodies[self._nodes[message.connection]] = message.body
        return [bodies[node] for node in range(len(self._hosts))]

    def _await_agents(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while missing := [host.name for node, host in enumerate(self._hosts) if node not in self._nodes.values()]:
            if time.monotonic() > deadline:
                problem = f"{' and '.join(missing)} did not join the job within {timeout:g} s"
                raise _StopError(Outcome(1, f"{problem}; if that is too short, raise SHARDWISE_SILENCE_SECONDS"))
            if (message := self._next()).kind == "joined":
                self._admit(**message.body)

    def _admit(self, node: int, version: str, reading: int, writing: int, problem: str | None = None) -> None:
        name = self._hosts[node].name
        if not problem and node in self._nodes.values():
            problem = f"two launchers have --node_rank={node}; give each host its own"
        if not problem and version != shardwise.__version__:
            problem = f"{name} has shardwise {version}, and the launcher {shardwise.__version__}; install one version"
        self._nodes[Connection(reading, writing, self._inbox, self._limits.silence)] = node
        if problem:
            raise _StopError(Outcome(1, problem))

    def _find_address(self, given: str | None, addresses: list[str], port: int, key: str) -> str:
        """An address at which every host reaches the first. It is numeric, since a host's name may mean loopback."""
        first = self._hosts[0]
        candidates = [given] if given else list(dict.fromkeys([first.network_name, *addresses]))
        problems = []
        for candidate in candidates:
            self._broadcast("probe", address=candidate, port=port, key=key)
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
        rendezvous = ready[0]["rendezvous"]
        address = self._find_address(given_address, **rendezvous)
        for host, answer in zip(self._hosts, ready, strict=True):
            first = self._ranks[-1].stop if self._ranks else 0
            self._ranks.append(range(first, first + answer["count"]))
            where = Slots(answer["count"], answer["gpus"]).where
            self._console.say(f"starting {_numbers(self._ranks[-1])} on {where} of {host.name}")
        self._console.debug(f"the ranks meet at {address}, port {rendezvous['port']}")
        place = {"address": address, "port": rendezvous["port"]}
        self._broadcast("open store", **place)
        self._gather("store open")  # Until then the port answers probes, which would confuse a rank.
        for connection, node in self._nodes.items():
            connection.send("start", **place, first=self._ranks[node].start, total=self._ranks[-1].stop)

    def _await_all(self, kind: str) -> dict[Connection, dict[str, Any]]:
        """One such message from each connected agent. A failure at this stage only follows from the first one."""
        bodies: dict[Connection, dict[str, Any]] = {}
        while awaited := self._nodes.keys() - bodies.keys() - self._lost.keys():
            if time.monotonic() > self._give_up_at:
                for connection in awaited:
                    self._lost[connection] = (
                        f"{self._hosts[self._nodes[connection]].name} did not report that it had stopped"
                    )
                break
            message = self._inbox.take()
            if not (kind == "bye" and message.connection in bodies):  # A connection may close after its `bye`.
                self._handle_control(message)
            if message.kind == kind and message.connection:
                bodies[message.connection] = message.body
                if kind == "bye":
                    message.connection.send("disconnect")
            elif message.kind == "failed" and message.connection is None:
                self._late_problem = message.body["problem"]
        return bodies

    def _stop(self, cause: Outcome, grace: float) -> Outcome:
        self._broadcast("stop", grace=grace)
        stopped = self._await_all("stopped").values()

        def conclusion() -> Outcome:
            if not self._ranks:
                return cause
            frozen = [rank for body in stopped for rank in body["frozen"]]
            cleanup_errors = [*(error for body in stopped for error in body["cleanup_errors"]), *self._lost.values()]
            late = Outcome(1, self._late_problem) if self._late_problem and not cause.problem else cause
            return late.after_stopping(frozen, cleanup_errors)

        self._broadcast("finish", **dataclasses.asdict(conclusion()))
        self._await_all("bye")  # Output is still arriving.
        return conclusion()


def _numbers(ranks: range) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]}-{ranks[-1]}"
