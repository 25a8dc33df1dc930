"""Which hosts the job runs on: the hostfile, and the flags that select from it."""

import argparse
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

from shardwise import devices
from shardwise.errors import ConfigError
from shardwise.launcher.settings_files import read_lines

_DEFAULT_HOSTFILE = Path("/job/hostfile")
_NAME = re.compile(r"(\w[\w.-]*@)?[\w:][\w.:-]*", re.ASCII)  # Nothing that ssh or a shell would act on.


@dataclass(frozen=True)
class Host:
    """What is asked of a host. Only the host itself can tell which GPUs that comes to."""

    name: str
    slots: int | None = None  # None for as many as it has.
    included: list[int] = field(default_factory=list)
    excluded: list[int] = field(default_factory=list)

    @property
    def is_this_one(self) -> bool:
        own = socket.gethostname()
        return self.name in ("localhost", "127.0.0.1", own, own.partition(".")[0])

    @property
    def network_name(self) -> str:
        return self.name.rpartition("@")[2]


def _slots(fields: list[str]) -> int | None:
    """Open MPI's max_slots is a ceiling on slots, and their number where that is not given."""
    counts: dict[str, int] = {}
    for text in fields:
        found = re.fullmatch(r"(slots|max_slots)=([1-9]\d{0,3})", text.replace("-", "_"))
        if not found or found[1] in counts:
            return None
        counts[found[1]] = int(found[2])
    slots = counts.get("slots", counts.get("max_slots"))
    return slots if slots and slots <= counts.get("max_slots", slots) else None


def read_hostfile(path: Path) -> dict[str, int]:
    hosts: dict[str, int] = {}
    for number, line in read_lines(path):
        text = line.partition("#")[0].strip()
        name, *fields = "=".join(part.strip() for part in text.split("=")).split()
        if (slots := _slots(fields)) is None or name in hosts:
            raise ConfigError(
                f'line {number} of {path} is {text!r}; give "name slots=N", once for each host, and no lower max_slots'
            )
        if not _NAME.fullmatch(name):
            raise ConfigError(f"line {number} of {path} names {name!r}; give one host's name or address")
        hosts[name] = slots
    if not hosts:
        raise ConfigError(f'{path} names no host; give lines "name slots=N", or omit --hostfile')
    return hosts


def _read_filter(flag: str, text: str, hosts: list[str]) -> dict[str, list[int]]:
    """An empty list stands for all of a host's slots."""
    named: dict[str, list[int]] = {}
    for part in text.split("@"):
        found = re.fullmatch(r"([^:]+)(?::(\d{1,4}(?:,\d{1,4})*))?", part.strip())
        if not found or found[1] not in hosts:
            raise ConfigError(f"{flag} names {part!r}; give a host among {', '.join(hosts)}, as in {hosts[0]}:0,2")
        if found[1] in named:
            raise ConfigError(f"{flag} names {found[1]} twice; list its slots once, as in {found[1]}:0,2")
        named[found[1]] = sorted({int(slot) for slot in found[2].split(",")}) if found[2] else []
    return named


def _known_hosts(flags: argparse.Namespace, warn: list[str]) -> dict[str, int | None]:
    """The hostfile's slot counts, or else this host alone."""
    path = Path(flags.hostfile) if flags.hostfile else _DEFAULT_HOSTFILE
    if path.exists():
        return dict(read_hostfile(path))
    if flags.no_ssh and flags.num_nodes and flags.num_nodes > 1:  # Nobody has to find them, so they need no names.
        if flags.hostfile or not flags.master_addr:
            raise ConfigError(f"there is no hostfile {path}; give one, or give --master_addr and no --hostfile")
        return {f"node {node}": None for node in range(flags.num_nodes)}
    if flags.hostfile:
        warn.append(f"there is no hostfile {path}, so this host alone is used")
    return {"localhost": None}


def choose_hosts(flags: argparse.Namespace, warn: list[str]) -> list[Host]:
    """In the hostfile's order, which is that of the ranks."""
    counts = {name: getattr(flags, name) for name in ("num_gpus", "num_nodes") if getattr(flags, name) is not None}
    if sum(map(bool, (counts, flags.include, flags.exclude))) > 1:
        raise ConfigError("--include, --exclude and --num_gpus or --num_nodes rule each other out; give one of them")
    for name, count in counts.items():
        devices.check_rank_count(f"--{name}", count)
    known = _known_hosts(flags, warn)
    if counts.get("num_nodes", 1) > len(known):
        raise ConfigError(
            f"--num_nodes={flags.num_nodes} is more than the {len(known)} known; list more in a --hostfile, or omit it"
        )
    included = _read_filter("--include", flags.include, list(known)) if flags.include else {}
    excluded = _read_filter("--exclude", flags.exclude, list(known)) if flags.exclude else {}
    hosts = [
        Host(name, flags.num_gpus or slots, included.get(name, []), excluded.get(name, []))
        for name, slots in list(known.items())[: flags.num_nodes]
        if (name in included or not included) and excluded.get(name) not in ([], list(range(slots or 0)))
    ]
    if not hosts:
        raise ConfigError(f"--exclude={flags.exclude} leaves no slot; exclude fewer")
    return hosts
