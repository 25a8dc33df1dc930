"""Runs the ranks of one host among several, under torch.distributed.run, each through a keeper."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import MissingExtraError, NotFoundError
from shardwise.launcher import tree
from shardwise.launcher.keeper import SOCKET_NAME
from shardwise.launcher.line import Inbox, Message
from shardwise.launcher.orders import Orders
from shardwise.launcher.outcome import Outcome, failure, survivors
from shardwise.launcher.ranks import HostRanks
from shardwise.launcher.slots import choose_slots
from shardwise.launcher.variables import with_absolute_path

# Settings of an outer torchrun, and an MPI's description of the agents, which libraries would take for the ranks.
_NOT_INHERITED = ("PET_", "TORCH_ELASTIC_WORKER_IDENTICAL", "OMPI_", "PMI_", "PMIX_", "MV2_COMM_WORLD_", "MPI_LOCAL")


@dataclass
class _Kept:
    name: str
    keeper: int
    process: int | None = None
    has_ended: bool = False


class Torchrun:
    """Making it takes over this process's folder and variables, and checks that the orders can be carried out."""

    def __init__(self, orders: Orders, inbox: Inbox) -> None:
        self._orders, self._inbox = orders, inbox
        try:
            os.chdir(orders.folder)
        except OSError as error:
            problem = f"the working folder {orders.folder} cannot be entered ({error.strerror})"
            raise NotFoundError(f"{problem}; start the launcher in one that every host has") from error
        for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
            del os.environ[name]
        os.environ.update(orders.variables)
        if importlib.util.find_spec("torch") is None:
            raise MissingExtraError('several hosts need PyTorch; install it with pip install "shardwise[torch]"')
        self._ranks = HostRanks(orders.script, choose_slots(orders.host), node=orders.node, nodes=orders.nodes)
        self.slots = self._ranks.slots
        self._kept: dict[socket.socket, _Kept] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()

    def start(self, address: str, port: int, *, stdout: int | None, stderr: int | None) -> None:
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="shardwise-launch-"))
        listener = socket.socket(socket.AF_UNIX)
        variables = {**os.environ, **with_absolute_path(os.environ), **self._ranks.variables}
        os.chdir(folder)  # A socket's whole path may be too long for it.
        listener.bind(SOCKET_NAME)
        listener.listen(self.slots.count)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        command = [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nnodes={self._orders.nodes}",
            f"--node-rank={self._orders.node}",
            f"--nproc-per-node={self.slots.count}",
            f"--rdzv-endpoint={f'[{address}]' if ':' in address else address}:{port}",
            f"--log-dir={Path(folder, 'logs')}",
            *("--no-python", sys.executable, "-m", "shardwise.launcher.keeper"),
        ]
        self._process = tree.start(command, env=variables, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(self.slots.count):
            threading.Thread(target=self._listen_to, args=listener.accept()[:1], daemon=True).start()

    def _listen_to(self, keeper: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError):
            for text in keeper.makefile("rb"):
                kind, body = json.loads(text)
                self._inbox.post(kind, keeper=keeper, **body)
        self._inbox.post("keeper lost", keeper=keeper)

    def _admit(self, keeper: socket.socket, process: int, variables: dict[str, str]) -> None:
        self._kept[keeper] = _Kept(f"rank {variables['RANK']} on {self._orders.host.name}", process)
        folder = self._orders.folder
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        variables["PWD"] = folder
        with contextlib.suppress(OSError):
            keeper.sendall(json.dumps(dataclasses.asdict(self._ranks.rank(variables, folder))).encode() + b"\n")

    def follow(self, message: Message) -> Outcome | None:
        """Call it with every message. It gives an outcome when a rank fails, or when the last one succeeds."""
        if message.kind == "keeper":
            self._admit(**message.body)
        elif "keeper" in message.body and (kept := self._kept.get(message.body["keeper"])):
            if message.kind == "rank started":
                kept.process = message.body["process"]
            elif message.kind == "rank refused":
                return Outcome(1, f"{kept.name} could not be started: {message.body['reason']}")
            elif message.kind == "keeper lost":
                return Outcome(1, f"the process that watched over {kept.name} was killed")
            elif message.body["code"] != 0:
                return failure(kept.name, message.body["code"])
            else:
                kept.has_ended = True
                if sum(other.has_ended for other in self._kept.values()) == self.slots.count:
                    return Outcome()
        for process, code in tree.ended_children():
            if self._process and process == self._process.pid:
                self._process.returncode = code
                return failure(f"torch.distributed.run on {self._orders.host.name}", code)
        return None

    def frozen(self) -> list[str]:
        sessions = tree.frozen_sessions()
        return [kept.name for kept in self._kept.values() if kept.process in sessions]

    def stop_ranks(self, grace: float, is_urgent: Callable[[], bool]) -> list[str]:
        """The store stays up for the ranks of other hosts. Returns what could not be ended."""
        if self._process is None:
            return []
        if len(self._kept) < self.slots.count and self._process.returncode is None:
            os.kill(self._process.pid, signal.SIGKILL)  # It would go on to start more.
        spared = [self._process.pid, *(kept.keeper for kept in self._kept.values())]
        sessions = [kept.process for kept in self._kept.values() if kept.process]
        left = tree.end_descendants(grace, sessions=sessions, spared=spared, is_urgent=is_urgent)
        return survivors(left, self._orders.host.name)

    def close(self) -> None:
        with self._resources:
            tree.end_descendants(0)
