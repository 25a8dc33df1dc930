"""Which of this host's GPUs and cores the ranks get."""

import argparse
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from shardwise import _core, devices
from shardwise.errors import ConfigError, DeviceError, UnsupportedError

_DEFAULT_HOSTFILE = Path("/job/hostfile")


@dataclass(frozen=True)
class Slots:
    count: int
    gpus: list[str]  # As CUDA_VISIBLE_DEVICES names them. Empty for CPU ranks.


def _visible_gpus() -> dict[int, str]:
    """By slot: a GPU's number, or its place in the list where UUIDs name them."""
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if devices.cpu_is_forced() or inherited in ("", "-1"):
        return {}
    if inherited is not None:
        names = [name.strip() for name in inherited.split(",") if name.strip()]
        return {int(name): name for name in names} if all(map(str.isdecimal, names)) else dict(enumerate(names))
    census = _core.count_gpus()
    if census.count == 0 and devices.has_gpu():
        raise DeviceError(f"no GPU can be used: {census.problem}; or set DS_ACCELERATOR=cpu for CPU ranks")
    return {slot: str(slot) for slot in range(census.count)}


def _read_hostfile(path: Path) -> dict[str, int]:
    hosts: dict[str, int] = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if text := line.partition("#")[0].strip():
            found = re.fullmatch(r"(\S+)\s+slots=([1-9]\d{0,3})", text)
            if not found or found[1] in hosts:
                raise ConfigError(f'line {number} of {path} is {text!r}; give "name slots=N", once for each host')
            hosts[found[1]] = int(found[2])
    if not hosts:
        raise ConfigError(f'{path} names no host; give lines "name slots=N", or omit --hostfile')
    return hosts


def _read_filter(flag: str, text: str, hosts: list[str]) -> dict[str, set[int] | None]:
    """None stands for all of a host's slots."""
    named: dict[str, set[int] | None] = {}
    for part in text.split("@"):
        found = re.fullmatch(r"([^:]+)(?::(\d{1,4}(?:,\d{1,4})*))?", part.strip())
        if not found or found[1] not in hosts:
            raise ConfigError(f"{flag} names {part!r}; give a host among {', '.join(hosts)}, as in {hosts[0]}:0,2")
        named[found[1]] = {int(slot) for slot in found[2].split(",")} if found[2] else None
    return named


def _hosts(flags: argparse.Namespace, warn: list[str]) -> dict[str, int | None]:
    """The hostfile's slot counts, or this host alone."""
    path = Path(flags.hostfile) if flags.hostfile else _DEFAULT_HOSTFILE
    if path.is_file():
        return dict(_read_hostfile(path))
    if flags.hostfile:
        warn.append(f"there is no hostfile {path}, so this host alone is used")
    return {"localhost": None}


def _require_this_host(names: list[str]) -> str:
    own = socket.gethostname()
    if len(names) != 1 or names[0] not in ("localhost", "127.0.0.1", own, own.partition(".")[0]):
        raise UnsupportedError(
            f"the flags select {' and '.join(names) or 'no host'}, and shardwise launch starts ranks on this host "
            f"({own}) alone; select only that one, since the ranks of a model must share a host"
        )
    return names[0]


def choose_slots(flags: argparse.Namespace, warn: list[str]) -> Slots:
    counts = {
        name: getattr(flags, name) for name in ("num_gpus", "num_nodes") if getattr(flags, name) not in (None, -1)
    }
    if sum(map(bool, (counts, flags.include, flags.exclude))) > 1:
        raise ConfigError("--include, --exclude and --num_gpus or --num_nodes rule each other out; give one of them")
    for name, count in counts.items():
        devices.check_rank_count(f"--{name}", count)
    hosts = _hosts(flags, warn)
    if counts.get("num_nodes", 1) > len(hosts):
        raise ConfigError(f"--num_nodes={flags.num_nodes} is more than the {len(hosts)} known; omit it")
    included = _read_filter("--include", flags.include, list(hosts)) if flags.include else {}
    excluded = _read_filter("--exclude", flags.exclude, list(hosts)) if flags.exclude else {}
    names = [name for name in list(included or hosts)[: counts.get("num_nodes")] if excluded.get(name, ()) is not None]
    host = _require_this_host(names)

    gpus = _visible_gpus()
    sockets = len(list(Path("/sys/devices/system/node").glob("node[0-9]*")))
    wanted = counts.get("num_gpus") or hosts[host] or len(gpus) or max(sockets, 1)
    if gpus and wanted > len(gpus):
        raise ConfigError(
            f"{wanted} ranks were asked for, and only GPUs {','.join(gpus.values())} are visible; start at most "
            f"{len(gpus)}, or set DS_ACCELERATOR=cpu for CPU ranks"
        )
    slots = list(gpus)[:wanted] if gpus else list(range(wanted))
    named = included.get(host) or excluded.get(host) or set()
    if (gpus or hosts[host]) and (unknown := named - set(slots)):
        raise ConfigError(f"{host} has no slot {min(unknown)}; name some of {','.join(map(str, slots))}")
    chosen = sorted(named) if included.get(host) else [slot for slot in slots if slot not in named]
    if not chosen:
        raise ConfigError(f"--exclude={flags.exclude} leaves no slot; exclude fewer")
    return Slots(len(chosen), [gpus[slot] for slot in chosen] if gpus else [])


def _place_of(cpu: int) -> tuple[int, int]:
    """Its socket and core."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return int((topology / "physical_package_id").read_text()), int((topology / "core_id").read_text())
    except (OSError, ValueError):
        return 0, cpu


def share_cores(listed: str | None, ranks: int) -> list[list[int]]:
    """Equal runs of neighbouring cores, so that a rank stays on one socket."""
    allowed = cpus = os.sched_getaffinity(0)
    if listed:
        spans = [re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part.strip()) for part in listed.split(",")]
        cpus = {cpu for span in spans if span for cpu in range(int(span[1]), int(span[2] or span[1]) + 1)}
        if not all(spans) or not cpus <= allowed:
            raise ConfigError(
                f"--bind_core_list={listed} cannot be used; list cores among {sorted(allowed)}, as in 0,2-3"
            )
    if len(cpus) < ranks:
        raise ConfigError(f"{len(cpus)} cores cannot be shared out among {ranks} ranks; omit --bind_cores_to_rank")
    ordered, share = sorted(cpus, key=_place_of), len(cpus) // ranks
    return [ordered[rank * share : (rank + 1) * share] for rank in range(ranks)]
