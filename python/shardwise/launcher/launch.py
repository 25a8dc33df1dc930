"""From the launcher's flags to running ranks."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwise.errors import ConfigError
from shardwise.launcher.console import Console
from shardwise.launcher.flags import read_flags
from shardwise.launcher.hostfile import Host, choose_hosts
from shardwise.launcher.limits import Limits
from shardwise.launcher.outcome import Outcome
from shardwise.launcher.ranks import HostRanks, Script
from shardwise.launcher.slots import choose_slots
from shardwise.launcher.sockets import reserved_port
from shardwise.launcher.supervisor import supervise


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


def _run_here(flags: argparse.Namespace, host: Host, limits: Limits, console: Console) -> Outcome:
    ranks = HostRanks(Script.from_flags(flags), choose_slots(host))
    count = ranks.slots.count
    warnings = ["--venv_script is not read, because the job has only this host"] if flags.venv_script else []
    with reserved_port("127.0.0.1", flags.master_port, warnings) as port:
        common = dict(os.environ, WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        common.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # An outer torchrun's store is not this job's.
        console.warn(warnings)
        console.say(f"starting {count} rank{'s' * (count > 1)} on {ranks.slots.where}")
        return supervise([ranks.rank(dict(common, RANK=str(r), LOCAL_RANK=str(r))) for r in range(count)], limits)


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
