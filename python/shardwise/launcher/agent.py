"""The launcher's agent on one host. It runs the host's ranks, and stops them when told to or when disconnected."""

import argparse
import contextlib
import os
import secrets
import select
import socket
import sys
import threading
import time
from typing import Any

from shardwise.distributed.interfaces import own_addresses
from shardwise.errors import Error
from shardwise.launcher import sockets, store, tree
from shardwise.launcher.connection import Connection, Inbox, Message, greeting, write_all
from shardwise.launcher.job_spec import JobSpec
from shardwise.launcher.limits import GRACE_SECONDS
from shardwise.launcher.outcome import Outcome, failure, signalled
from shardwise.launcher.ranks import HostRanks
from shardwise.launcher.supervisor import Supervisor


class Agent:
    """With `own_spec` the agent is a launcher that the user started: it is sent no job spec, and relays no output."""

    def __init__(self, connection: Connection, inbox: Inbox, own_spec: JobSpec | None = None) -> None:
        self._connection, self._inbox, self._spec = connection, inbox, own_spec
        self._relays_output = own_spec is None
        self._ranks: HostRanks | None = None
        self._supervisor: Supervisor | None = None
        self._stop_report: dict[str, Any] | None = None
        self._server: sockets.Server | None = None
        self._resources = contextlib.ExitStack()
        self._relays: list[threading.Thread] = []
        self._signals = 0
        self._grace: float | None = None  # Set once the ranks are to be stopped.
        self._is_disconnected = False
        self._own_problem: Outcome | None = None
        self._job_outcome: Outcome | None = None

    def run(self) -> Outcome:
        with self._resources:
            self._resources.callback(tree.end_descendants, 0)  # The store is needed until the job is over.
            while self._grace is None:
                try:
                    self._handle(self._inbox.take())
                except (Error, OSError) as error:
                    self._fail(Outcome(1, f"on {self._name}: {error}"))
            report = self._stop_ranks(self._grace)
            self._connection.send("stopped", **report)
            while self._job_outcome is None and not self._is_disconnected and self._signals < 2:
                self._handle_control(self._inbox.take())
        self._disconnect()
        return self._job_outcome or (self._own_problem or Outcome(1, "the job was stopped")).after_stopping(**report)

    @property
    def _name(self) -> str:
        return self._spec.host.name if self._spec else socket.gethostname()

    def _fail(self, problem: Outcome, grace: float = GRACE_SECONDS) -> None:
        self._own_problem = self._own_problem or problem
        if self._grace is None:
            self._grace = grace
            self._connection.send("failed", status=problem.status, problem=problem.problem, grace=grace)

    def _handle_control(self, message: Message) -> None:
        """Handles the messages that apply in every phase of the job."""
        if message.kind == "stop":
            if message.body["grace"] == 0:
                self._kill_ranks()
            self._grace = message.body["grace"] if self._grace is None else self._grace
        elif message.kind == "ranks stopped":
            self._stop_report = message.body
        elif message.kind == "finish":
            self._job_outcome = Outcome(**message.body)
        elif message.kind == "disconnect":
            self._is_disconnected = True
        elif message.kind == "lost":
            self._is_disconnected = True
            if self._grace is not None:
                self._kill_ranks()
            self._fail(Outcome(1, f"lost touch with the first host's launcher: {message.body['reason']}"))
        elif message.kind == "signal":
            self._signals += 1
            number = message.body["number"]
            grace = self._spec.limits.grace_after(number) if self._spec else GRACE_SECONDS
            self._fail(signalled(f"the launcher on {self._name}", number), grace)
            if self._signals == 2:
                self._kill_ranks()
                self._connection.send("kill")

    def _kill_ranks(self) -> None:
        if self._supervisor:
            self._supervisor.stop(0)

    def _stop_ranks(self, grace: float) -> dict[str, Any]:
        """Returns the ranks that were frozen, and what could not be ended."""
        if self._supervisor is None:
            return {"frozen": [], "cleanup_errors": []}
        self._supervisor.stop(grace)
        while self._stop_report is None:
            self._handle_control(self._inbox.take())
        return self._stop_report

    def _handle(self, message: Message) -> None:
        self._handle_control(message)
        if message.kind == "job spec":
            self._spec = self._spec or JobSpec.from_json(message.body)
            self._prepare(self._spec)
        elif message.kind == "probe":
            self._probe(**message.body)
        elif message.kind == "open store":
            self._open_store(**message.body)
        elif message.kind == "start" and self._spec and self._ranks:
            self._start(self._spec, self._ranks, **message.body)
        elif message.kind == "ranks done":
            self._connection.send("done")
        elif message.kind == "ranks failed":
            self._fail(message.body["outcome"], message.body["grace"])
        elif message.kind == "store ended":
            self._fail(failure(f"the store of torch.distributed on {self._name}", message.body["code"]))

    def _prepare(self, spec: JobSpec) -> None:
        self._ranks = spec.adopt()
        warnings: list[str] = []
        rendezvous = None
        if spec.node == 0:
            port = spec.port or 0
            if not spec.is_port_agreed:
                port = self._resources.enter_context(sockets.reserved_port("", port, warnings))
            key = secrets.token_hex()
            self._server = sockets.Server(port, key, socket.socket.close)
            rendezvous = {"addresses": own_addresses(), "port": port, "key": key}
        slots = self._ranks.slots
        self._connection.send("ready", count=slots.count, gpus=slots.gpus, warnings=warnings, rendezvous=rendezvous)

    def _probe(self, address: str, port: int, key: str) -> None:
        try:
            with sockets.connect(address, port, key) as connection:
                self._connection.send("probed", address=connection.getpeername()[0], problem=None)
        except OSError as error:
            self._connection.send("probed", address=None, problem=error.strerror or str(error))

    def _open_store(self, address: str, port: int) -> None:
        if self._server:  # Only the first host has one.
            self._server.close()
            store.start(address, port, self._inbox)
        self._connection.send("store open")

    def _start(self, spec: JobSpec, host: HostRanks, address: str, port: int, first: int, total: int) -> None:
        path = os.pathsep.join(filter(None, [spec.folder, os.environ.get("PYTHONPATH")]))
        inherited = dict(os.environ, **store.CLIENT_VARIABLES, PYTHONPATH=path)
        ranks = host.ranks(inherited, address, port, first=first, total=total)
        with contextlib.ExitStack() as opened:
            null = os.open(os.devnull, os.O_RDONLY)
            opened.callback(os.close, null)
            # The connection must close as soon as the agent dies, so the supervisor keeps no copy of it.
            redirects = dict.fromkeys([0, *self._connection.descriptors], null)
            if self._relays_output:
                redirects |= {stream: self._open_relay(stream, opened) for stream in (1, 2)}
            self._supervisor = Supervisor(ranks, spec.limits, self._inbox, host=self._name, redirects=redirects)

    def _open_relay(self, stream: int, pipes: contextlib.ExitStack) -> int:
        reading, writing = os.pipe()
        pipes.callback(os.close, writing)

        def relay() -> None:
            while data := os.read(reading, 1 << 20):  # All that the pipe holds, so that no write is cut in two.
                self._connection.send_output(stream, data)

        self._relays.append(threading.Thread(target=relay, daemon=True))
        self._relays[-1].start()
        return writing

    def _disconnect(self) -> None:
        """Sends `bye` after the last of the output, and waits for the coordinator to disconnect."""

        def finish() -> None:
            for relay in self._relays:
                relay.join()
            self._connection.send("bye")

        threading.Thread(target=finish, daemon=True).start()
        while not self._is_disconnected and self._signals < 2:
            self._handle_control(self._inbox.take())


def _await_connection(name: str, inbox: Inbox, seconds: float) -> socket.socket | None:
    """The key goes out on stdout, which only the launcher reads. Any user could read a command's arguments."""
    key = secrets.token_hex()
    server = sockets.Server(0, key, lambda connection: inbox.post("connected", connection=connection))
    write_all(1, greeting(name=name, addresses=own_addresses(), port=server.port, key=key))
    stdout_closed = select.poll()
    stdout_closed.register(1, 0)
    deadline = time.monotonic() + seconds
    with contextlib.closing(server):
        while time.monotonic() < deadline and not stdout_closed.poll(0):
            message = inbox.take()
            if message.kind != "nothing":
                return message.body.get("connection")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="the agent of shardwise launch")
    parser.add_argument("--silence", type=float, required=True)
    parser.add_argument("--listen", action="store_true", help="use TCP, because stdin does not reach this host")
    parser.add_argument("--name", help="which of the job's hosts this is")
    parser.add_argument("--name_from", metavar="VARIABLE")
    flags = parser.parse_args()
    name = os.environ.get(flags.name_from, "") if flags.name_from else flags.name
    inbox = Inbox()
    tree.become_reaper(lambda number: inbox.post("signal", number=number))
    if flags.listen:
        if not (connection := _await_connection(name, inbox, 4 * flags.silence)):
            sys.exit(f"error: the launcher did not connect to its agent on {socket.gethostname()}")
        reading = writing = connection.detach()
    else:
        write_all(1, greeting(name=name))
        reading, writing = os.dup(0), os.dup(1)
        os.dup2(2, 1)  # Nothing else may write into the connection.
    Agent(Connection(reading, writing, inbox, flags.silence), inbox).run()
