"""How launchers find each other when the user starts one on each host.

They meet on the job's own port before the job needs it, and keep those connections. No second port has to be open.
"""

import socket
import time

from shardwise.errors import ConfigError, RankTimeoutError
from shardwise.launcher import sockets
from shardwise.launcher.agent import Agent
from shardwise.launcher.line import Inbox, Line, greeting, split_greeting
from shardwise.launcher.orders import Orders
from shardwise.launcher.outcome import Outcome, signalled

DEFAULT_PORT = 29500
_KEY = "shardwise launch --no_ssh"  # No secret: it tells launchers from other programs. No orders cross these lines.


def await_launchers(port: int, nodes: int, inbox: Inbox) -> sockets.Answerer:
    """On the first host. Posts `joined` for each that calls."""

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
        node, line = min(facts["node"], nodes - 1), connection.detach()
        inbox.post("joined", node=node, version=facts["version"], reading=line, writing=line, problem=problem)

    try:
        return sockets.Answerer(port, _KEY, admit)
    except OSError as error:
        raise ConfigError(f"port {port} is taken or not allowed; give every host another --master_port") from error


def join_first_launcher(address: str, port: int, orders: Orders, inbox: Inbox) -> Outcome:
    """On every other host. Runs its ranks, and returns how the whole job ended."""
    deadline = time.monotonic() + orders.limits.meeting
    while True:
        try:
            connection = sockets.call(address, port, _KEY)
            break
        except OSError as error:  # It may not have been started yet, and then even its name may be unknown.
            if time.monotonic() > deadline:
                raise RankTimeoutError(
                    f"no launcher answered at {address}, port {port}, within {orders.limits.meeting:g} s "
                    f"({error.strerror or error}); start one there with --node_rank=0, or correct --master_addr"
                ) from error
        if (message := inbox.take(0.2)).kind == "signal":
            return signalled("the launcher", message.body["number"])
    connection.sendall(greeting(node=orders.node, nodes=orders.nodes))
    line = connection.detach()
    return Agent(Line(line, line, inbox, orders.limits.silence), inbox, orders).run()
