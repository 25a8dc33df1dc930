"""Runs a job on several hosts, or on one that is not this one."""

import argparse
import math
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from shardwise.launcher import no_ssh, tree
from shardwise.launcher.backends import BackendProcess, choose_backends, local_backend
from shardwise.launcher.connection import Inbox
from shardwise.launcher.console import Console
from shardwise.launcher.coordinator import Coordinator
from shardwise.launcher.hostfile import Host
from shardwise.launcher.job_spec import JobSpec
from shardwise.launcher.limits import GRACE_SECONDS, Limits
from shardwise.launcher.outcome import Outcome
from shardwise.launcher.ranks import Script
from shardwise.launcher.variables import forwarded_variables


def _job_specs(flags: argparse.Namespace, hosts: Sequence[Host], limits: Limits, console: Console) -> list[JobSpec]:
    warnings: list[str] = []
    script, variables = Script.from_flags(flags), forwarded_variables(os.environ, warnings)
    console.warn(warnings)
    console.debug(f"passing on {', '.join(sorted(variables)) or 'no variables'}")
    port = flags.master_port or (no_ssh.DEFAULT_PORT if flags.no_ssh else None)
    return [
        JobSpec(host, node, len(hosts), script, str(Path.cwd()), variables, limits, port, is_port_agreed=flags.no_ssh)
        for node, host in enumerate(hosts)
    ]


def run_on_hosts(flags: argparse.Namespace, hosts: Sequence[Host], limits: Limits, console: Console) -> Outcome:
    """Call it once in a process."""
    specs = _job_specs(flags, hosts, limits, console)
    inbox = Inbox()
    tree.become_reaper(lambda number: inbox.post("signal", number=number))
    port, server = specs[0].port or 0, None
    if flags.no_ssh and flags.node_rank > 0:
        address = flags.master_addr or hosts[0].network_name
        console.say(f"joining the launcher at {address}, port {port}")
        return no_ssh.join_first_launcher(address, port, specs[flags.node_rank], inbox)
    if flags.no_ssh:
        server = no_ssh.await_launchers(port, len(hosts), inbox)
        console.say(f"waiting on port {port} for the other hosts' launchers")
        backends, timeout = [local_backend(flags, limits)], limits.rendezvous
    else:
        backends = choose_backends(flags, limits, hosts)
        timeout = math.inf if flags.launcher == "slurm" else limits.login  # Slurm's queue may take days.

    coordinator = Coordinator(hosts, limits, inbox, console)
    try:
        for backend in backends:
            console.debug(f"running {shlex.join(backend.command)}")
        processes = [BackendProcess(backend, hosts, inbox) for backend in backends]
        outcome = coordinator.run(
            [None if flags.no_ssh and own.node > 0 else own for own in specs],
            address=flags.master_addr,
            timeout=timeout,
            on_joined=server.close if server else lambda: None,
        )
        if coordinator.has_all_hosts:  # Then the back ends exit by themselves, and Slurm records no cancelled step.
            deadline = time.monotonic() + GRACE_SECONDS
            for process in processes:
                process.wait(deadline)
        return outcome
    finally:
        tree.end_descendants()
