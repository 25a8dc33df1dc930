"""Launch back ends, the programs that start an agent on each host: ssh, pdsh, srun and mpirun.

Their commands hold nothing of the job. The script, its arguments and its variables follow on the agent's connection.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from shardwise.errors import ConfigError, NotFoundError
from shardwise.launcher import sockets, tree
from shardwise.launcher.connection import Inbox, split_greeting, write_all
from shardwise.launcher.hostfile import Host
from shardwise.launcher.limits import Limits
from shardwise.launcher.outcome import how_it_ended
from shardwise.launcher.variables import with_absolute_path

# A sourced script sees its caller's arguments, and conda's acts on them.
_SOURCE_AND_RUN = 'words=("$@"); set --; source "${words[0]}" </dev/null && exec "${words[@]:1}"'


@dataclass(frozen=True)
class LaunchBackend:
    command: list[str]
    nodes: dict[str, int]  # By the name with which each agent will greet.
    passes_stdin: bool = False
    variables: dict[str, str] = field(default_factory=dict)


def _agent(flags: argparse.Namespace, limits: Limits, *words: str) -> list[str]:
    command = [*tree.python_main("shardwise.launcher.agent"), f"--silence={limits.silence}", *words]
    if path := with_absolute_path(os.environ):  # PYTHONPATH may be how Python finds shardwise.
        command = ["env", f"PYTHONPATH={path['PYTHONPATH']}", *command]
    if flags.venv_script:
        command = ["bash", "-c", _SOURCE_AND_RUN, "bash", str(Path(flags.venv_script).absolute()), *command]
    return command


def local_backend(flags: argparse.Namespace, limits: Limits) -> LaunchBackend:
    """For the first host's own agent, where the user starts the launchers."""
    return LaunchBackend(_agent(flags, limits, "--name=0"), {"0": 0}, passes_stdin=True)


def _ssh_options(flags: argparse.Namespace, limits: Limits) -> list[str]:
    """No ssh control master may start here, because it would be ended with the job."""
    settings = ["BatchMode=yes", "ControlMaster=no", f"ConnectTimeout={limits.silence:.0f}"]
    settings += [f"ServerAliveInterval={limits.silence:.0f}", *([f"Port={flags.ssh_port}"] if flags.ssh_port else [])]
    return ["-T", *(f"-o{setting}" for setting in settings)]


def _for_ssh(flags: argparse.Namespace, limits: Limits, host: Host, node: int) -> LaunchBackend:
    remote = shlex.join(["exec", *_agent(flags, limits, f"--name={node}")])
    command = ["ssh", *flags.launcher_args, *_ssh_options(flags, limits), "--", host.name, remote]
    return LaunchBackend(command, {str(node): node}, passes_stdin=True)


def _for_pdsh(flags: argparse.Namespace, limits: Limits, host: Host, node: int) -> LaunchBackend:
    """One pdsh a host, since one for all would not end, or say who failed, until all had ended."""
    remote = shlex.join(["exec", *_agent(flags, limits, "--listen", f"--name={node}")]).replace("%", "%%")
    options = " ".join([os.environ.get("PDSH_SSH_ARGS_APPEND", ""), *_ssh_options(flags, limits)]).strip()
    variables = {"PDSH_SSH_ARGS_APPEND": options, "PDSH_RCMD_TYPE": os.environ.get("PDSH_RCMD_TYPE", "ssh")}
    command = ["pdsh", "-S", "-N", *flags.launcher_args, "-w", host.name, remote]
    return LaunchBackend(command, {str(node): node}, variables=variables)


def _for_slurm(flags: argparse.Namespace, limits: Limits, names: list[str]) -> LaunchBackend:
    """Slurm numbers tasks in an order of its own, so agents go by their nodes' names."""
    layout = [f"--nodes={len(names)}", f"--ntasks={len(names)}", "--ntasks-per-node=1", f"--nodelist={','.join(names)}"]
    options = ["--job-name=shardwise", "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL", *flags.launcher_args]
    agent = _agent(flags, limits, "--listen", "--name_from=SLURMD_NODENAME")
    return LaunchBackend(["srun", *layout, *options, *agent], {name: node for node, name in enumerate(names)})


def _for_mpi(flags: argparse.Namespace, limits: Limits, names: list[str]) -> LaunchBackend:
    """An agent's cores are all that its ranks can get, so the agent must not be bound to cores."""
    if flags.launcher == "openmpi":
        command = ["mpirun", *flags.launcher_args]
        variables = {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
        for node, name in enumerate(names):
            agent = _agent(flags, limits, "--listen", f"--name={node}")
            command += [*[":"] * (node > 0), "-n", "1", "--host", name, *agent]
    else:  # The others share Hydra.
        layout = ["-hosts", ",".join(names), "-ppn", "1", "-n", str(len(names))]
        command = ["mpirun", *flags.launcher_args, *layout, *_agent(flags, limits, "--listen", "--name_from=PMI_RANK")]
        variables = {"HYDRA_BINDING": "none", "I_MPI_PIN": "0"}
    return LaunchBackend(command, {str(node): node for node in range(len(names))}, variables=variables)


def choose_backends(flags: argparse.Namespace, limits: Limits, hosts: Sequence[Host]) -> list[LaunchBackend]:
    names = [host.name for host in hosts]
    for name in names:
        if flags.launcher != "ssh" and re.search(":" if flags.launcher == "pdsh" else "[:@]", name):
            raise ConfigError(f"--launcher={flags.launcher} would misread the host {name}; give its plain name")
    if flags.launcher in ("ssh", "pdsh"):
        for_host = _for_ssh if flags.launcher == "ssh" else _for_pdsh
        backends = [for_host(flags, limits, host, node) for node, host in enumerate(hosts)]
    else:
        backends = [(_for_slurm if flags.launcher == "slurm" else _for_mpi)(flags, limits, names)]
    if not shutil.which(program := backends[0].command[0]):
        raise NotFoundError(f"there is no {program} on the PATH; install it, or use another --launcher or --no_ssh")
    return backends


class BackendProcess:
    """A running launch back end. It posts `joined` for each agent that arrives, and `failed` if one cannot."""

    def __init__(self, backend: LaunchBackend, hosts: Sequence[Host], inbox: Inbox) -> None:
        self._backend, self._hosts, self._inbox = backend, hosts, inbox
        self._awaited = dict(backend.nodes)
        self._process = tree.start(
            backend.command,
            orphaned=signal.SIGTERM,  # srun and mpirun have things to give back.
            env={**os.environ, **backend.variables},
            stdin=subprocess.PIPE if backend.passes_stdin else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            bufsize=0,  # What follows a greeting belongs to the connection.
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def wait(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))

    def _watch(self) -> None:
        stdout = cast(IO[bytes], self._process.stdout)
        for text in iter(stdout.readline, b""):
            login_output, facts = split_greeting(text)
            with contextlib.suppress(OSError):
                write_all(2, login_output)
            if facts is None:
                continue
            if (node := self._awaited.pop(facts["name"], None)) is None:
                problem = f"{self._backend.command[0]} started an agent on {facts['name']!r}, which was not asked for"
                self._inbox.post("failed", problem=f"{problem}; name the hosts as that program does")
            elif self._process.stdin:
                ends = {"reading": os.dup(stdout.fileno()), "writing": os.dup(self._process.stdin.fileno())}
                self._process.stdin.close()
                self._inbox.post("joined", node=node, version=facts["version"], **ends)
                return
            else:
                threading.Thread(target=self._connect, args=(node, facts), daemon=True).start()
        if self._awaited:
            names = " and ".join(self._hosts[node].name for node in self._awaited.values())
            program = Path(self._backend.command[0]).name
            self._inbox.post(
                "failed",
                problem=f"nothing could be started on {names}: {program} {how_it_ended(self._process.wait())}; check "
                f"that {program} gets there without asking anything, and that {sys.executable} has shardwise there",
            )

    def _connect(self, node: int, facts: dict[str, Any]) -> None:
        host = self._hosts[node]
        addresses = list(dict.fromkeys([host.network_name, *facts["addresses"]]))
        for address in addresses:
            with contextlib.suppress(OSError):
                descriptor = sockets.connect(address, facts["port"], facts["key"]).detach()
                self._inbox.post("joined", node=node, version=facts["version"], reading=descriptor, writing=descriptor)
                return
        problem = f"port {facts['port']} of {host.name} cannot be reached at {', '.join(addresses)}"
        self._inbox.post("failed", problem=f"{problem}; use --launcher=ssh, which needs no such port")
