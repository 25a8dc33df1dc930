"""How launchers find each other when the user starts one on each host.

The launchers connect on the job's own port before the store needs it, and stay connected. No second port is needed.
"""

import socket
import time

from shardwise.errors import ConfigError, RankTimeoutError
from shardwise.launcher import sockets
from shardwise.launcher.agent import Agent
from shardwise.launcher.connection import Connection, Inbox, greeting, split_greeting
from shardwise.launcher.job_spec import JobSpec
from shardwise.launcher.outcome import Outcome, signalled

DEFAULT_PORT = 29500
_KEY = "shardwise launch --no_ssh"  # No secret: it tells launchers from other programs, and no job spec is sent.


def await_launchers(port: int, nodes: int, inbox: Inbox) -> sockets.Server:
    """On the first host. Posts `joined` for each launcher that connects."""

    def admit(connection: socket.socket) -> None:
        with connection.makefile("rb", buffering=0) as stream:
            facts = split_greeting(stream.readline(4096))[1]
        if facts is None:
            raise ConnectionError("no greeting")
        problem = None
        if facts["nodes"] != nodes:
            problem = (
                f"the launcher with --node_rank={facts['node']} counts {facts['nodes']} hosts, and the first counts "
                f"{nodes}; give all the same hostfile and flags"
            )
        node, descriptor = min(facts["node"], nodes - 1), connection.detach()
        inbox.post(
            "joined", node=node, version=facts["version"], reading=descriptor, writing=descriptor, problem=problem
        )

    try:
        return sockets.Server(port, _KEY, admit)
    except OSError as error:
        raise ConfigError(f"port {port} is taken or not allowed; give every host another --master_port") from error


def join_first_launcher(address: str, port: int, spec: JobSpec, inbox: Inbox) -> Outcome:
    """On every other host. Runs its ranks, and returns how the whole job ended."""
    deadline = time.monotonic() + spec.limits.rendezvous
    while True:
        try:
            connection = sockets.connect(address, port, _KEY)
            break
        except OSError as error:  # The first host may not be up yet, and then even its name may be unknown.
            if time.monotonic() > deadline:
                raise RankTimeoutError(
                    f"no launcher answered at {address}, port {port}, within {spec.limits.rendezvous:g} s "
                    f"({error.strerror or error}); start one there with --node_rank=0, or correct --master_addr"
                ) from error
        if (message := inbox.take(0.2)).kind == "signal":
            return signalled("the launcher", message.body["number"])
    connection.sendall(greeting(node=spec.node, nodes=spec.nodes))
    descriptor = connection.detach()
    return Agent(Connection(descriptor, descriptor, inbox, spec.limits.silence), inbox, spec).run()
