"""Runs a job on several hosts, or on one that is not this one."""

import argparse
import math
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from shardwise.launcher import no_ssh, tree
from shardwise.launcher.carriers import Transit, choose_carriers, local_carrier
from shardwise.launcher.conductor import Conductor
from shardwise.launcher.console import Console
from shardwise.launcher.hostfile import Host
from shardwise.launcher.limits import GRACE_SECONDS, Limits
from shardwise.launcher.line import Inbox
from shardwise.launcher.orders import Orders
from shardwise.launcher.outcome import Outcome
from shardwise.launcher.ranks import Script
from shardwise.launcher.variables import forwarded_variables


def _orders(flags: argparse.Namespace, hosts: Sequence[Host], limits: Limits, console: Console) -> list[Orders]:
    warnings: list[str] = []
    script, variables = Script.from_flags(flags), forwarded_variables(os.environ, warnings)
    console.warn(warnings)
    console.debug(f"passing on {', '.join(sorted(variables)) or 'no variables'}")
    port = flags.master_port or (no_ssh.DEFAULT_PORT if flags.no_ssh else None)
    return [
        Orders(host, node, len(hosts), script, str(Path.cwd()), variables, limits, port, is_port_agreed=flags.no_ssh)
        for node, host in enumerate(hosts)
    ]


def run_on_hosts(flags: argparse.Namespace, hosts: Sequence[Host], limits: Limits, console: Console) -> Outcome:
    """Call it once in a process."""
    orders = _orders(flags, hosts, limits, console)
    inbox = Inbox()
    tree.take_charge(lambda number: inbox.post("signal", number=number))
    port, answerer = orders[0].port or 0, None
    if flags.no_ssh and flags.node_rank > 0:
        address = flags.master_addr or hosts[0].network_name
        console.say(f"joining the launcher at {address}, port {port}")
        return no_ssh.join_first_launcher(address, port, orders[flags.node_rank], inbox)
    if flags.no_ssh:
        answerer = no_ssh.await_launchers(port, len(hosts), inbox)
        console.say(f"waiting on port {port} for the other hosts' launchers")
        carriers, patience = [local_carrier(flags, limits)], limits.meeting
    else:
        carriers = choose_carriers(flags, limits, hosts)
        patience = math.inf if flags.launcher == "slurm" else limits.login  # Its queue may take days.

    conductor = Conductor(hosts, limits, inbox, console)
    try:
        for carrier in carriers:
            console.debug(f"running {shlex.join(carrier.command)}")
        transits = [Transit(carrier, hosts, inbox) for carrier in carriers]
        outcome = conductor.run(
            [None if flags.no_ssh and own.node > 0 else own for own in orders],
            address=flags.master_addr,
            patience=patience,
            on_met=answerer.close if answerer else lambda: None,
        )
        if conductor.has_all_hosts:  # Then the carriers end by themselves, and Slurm records no cancelled step.
            deadline = time.monotonic() + GRACE_SECONDS
            for transit in transits:
                transit.wait(deadline)
        return outcome
    finally:
        tree.end_descendants()
