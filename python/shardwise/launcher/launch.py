"""From the launcher's flags to running ranks."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwise.errors import ConfigError
from shardwise.launcher import tree
from shardwise.launcher.connection import Inbox
from shardwise.launcher.console import Console
from shardwise.launcher.flags import read_flags
from shardwise.launcher.hostfile import Host, choose_hosts
from shardwise.launcher.limits import GRACE_SECONDS, Limits
from shardwise.launcher.outcome import Outcome, signalled
from shardwise.launcher.ranks import HostRanks, Rank, Script
from shardwise.launcher.slots import choose_slots
from shardwise.launcher.sockets import reserved_port
from shardwise.launcher.supervisor import Supervisor


@contextlib.contextmanager
def _pid_file() -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"{os.getpid()}.deepspeed")
    path.unlink(missing_ok=True)
    with path.open("x") as file:
        file.write(str(os.getpid()))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _supervise(ranks: Sequence[Rank], limits: Limits) -> Outcome:
    """Waits until all ranks have ended, one has failed, or a signal says to stop. Call it once in a process."""
    inbox = Inbox()
    tree.become_reaper(lambda number: inbox.post("signal", number=number))
    supervisor = Supervisor(ranks, limits, inbox)
    causes, signals = [], 0
    while (message := inbox.take()).kind != "ranks stopped":
        if message.kind == "signal":
            signals += 1
            causes.append(signalled("the launcher", message.body["number"]))
            supervisor.stop(limits.grace_after(message.body["number"]) if signals == 1 else 0)
        elif message.kind == "ranks done":
            causes.append(Outcome())
            supervisor.stop(GRACE_SECONDS)
        elif message.kind == "ranks failed":
            causes.append(message.body["outcome"])
    tree.end_descendants(0)
    return causes[0].after_stopping(**message.body)


def _run_here(flags: argparse.Namespace, host: Host, limits: Limits, console: Console) -> Outcome:
    ranks = HostRanks(Script.from_flags(flags), choose_slots(host))
    count = ranks.slots.count
    warnings = ["--venv_script is not read, because the job has only this host"] if flags.venv_script else []
    with reserved_port("127.0.0.1", flags.master_port, warnings) as port:
        inherited = dict(os.environ)
        inherited.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # Rank 0 hosts the store, even under an outer torchrun.
        console.warn(warnings)
        console.say(f"starting {count} rank{'s' * (count > 1)} on {ranks.slots.where}")
        return _supervise(ranks.ranks(inherited, "127.0.0.1", port, first=0, total=count), limits)


def launch(words: Sequence[str]) -> int:
    """Returns the exit status: that of the first rank to fail."""
    flags = read_flags(words)
    console, limits = Console(flags), Limits.from_variables()
    warnings: list[str] = []
    hosts = choose_hosts(flags, warnings)
    console.warn(warnings)
    if flags.no_ssh and flags.node_rank >= len(hosts):
        raise ConfigError(
            f"--node_rank={flags.node_rank} is too high for {len(hosts)} host{'s' * (len(hosts) > 1)}; count from 0, "
            "and give the hosts by --hostfile or --num_nodes"
        )
    with _pid_file() if flags.save_pid else contextlib.nullcontext():
        if len(hosts) == 1 and (flags.no_ssh or (hosts[0].is_this_one and not flags.force_multi)):
            outcome = _run_here(flags, hosts[0], limits, console)
        else:
            from shardwise.launcher.cluster import run_on_hosts  # Every other command would pay for the import.

            outcome = run_on_hosts(flags, hosts, limits, console)
    if outcome.problem:
        console.error(outcome.problem)
    return outcome.status
