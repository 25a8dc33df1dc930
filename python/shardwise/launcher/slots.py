"""Which of this host's GPUs and cores the ranks get."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from shardwise import _core, devices
from shardwise.errors import ConfigError, DeviceError
from shardwise.launcher.hostfile import Host


@dataclass(frozen=True)
class Slots:
    count: int
    gpus: list[str]  # As CUDA_VISIBLE_DEVICES names them. Empty for CPU ranks.

    @property
    def where(self) -> str:
        return f"GPU{'s' * (self.count > 1)} {','.join(self.gpus)}" if self.gpus else "the CPU"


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


def choose_slots(host: Host) -> Slots:
    """To be called on that host."""
    gpus = _visible_gpus()
    sockets = len(list(Path("/sys/devices/system/node").glob("node[0-9]*")))
    wanted = host.slots or len(gpus) or max(sockets, 1)
    if gpus and wanted > len(gpus):
        raise ConfigError(
            f"{wanted} ranks were asked for, and only GPUs {','.join(gpus.values())} are visible; start at most "
            f"{len(gpus)}, or set DS_ACCELERATOR=cpu for CPU ranks"
        )
    slots = list(gpus)[:wanted] if gpus else list(range(wanted))
    if (gpus or host.slots) and (unknown := {*host.included, *host.excluded} - set(slots)):
        raise ConfigError(f"this host has no slot {min(unknown)}; name some of {','.join(map(str, slots))}")
    chosen = host.included or [slot for slot in slots if slot not in host.excluded]
    if not chosen:
        raise ConfigError("--exclude leaves no slot on this host; exclude fewer")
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
