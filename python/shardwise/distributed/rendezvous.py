"""Brings together the processes that run one model. They then talk through shared memory, or across hosts."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import shardwise
from shardwise import _core
from shardwise.checkpoints.archives import sharing_checks
from shardwise.distributed.job import Job, choose_interface, start_distributed
from shardwise.errors import ConfigError, RankTimeoutError, StateError


def members_of_group(job: Job, ranks: int) -> list[int]:
    """A job with more processes than the model has `ranks` runs it several times, on neighbouring ranks."""
    if job.size % ranks != 0:
        raise ConfigError(
            f"the launcher started {job.size} processes, which cannot form groups of {ranks} ranks; "
            f"start a multiple of {ranks}, or use {job.size} ranks"
        )
    first = job.rank - job.rank % ranks
    return list(range(first, first + ranks))


def _place() -> str:
    """Equal for the processes of one host or container. NCCL_HOSTID tells hosts apart here as it does in NCCL."""
    spaces = [str(Path("/proc/self/ns", kind).readlink()) for kind in ("pid", "net")]
    return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text(), *spaces, os.environ.get("NCCL_HOSTID", "")])


class Rendezvous:
    """Passes notes between the members of a group, through the store of torch.distributed."""

    def __init__(self, job: Job, members: Sequence[int], timeout: float) -> None:
        self._rank, self._members, self._timeout = job.rank, members, timeout
        self._distributed = start_distributed(job, timeout)
        self._store = self._distributed.distributed_c10d._get_default_store()
        group = f"shardwise/{','.join(map(str, members))}"
        self._name = f"{group}/{self._ask('add', f'{group}/meetings/{job.rank}', 1)}"

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            raise StateError(f"rank {self._rank} lost touch with the job; see rank 0's output for the cause") from error

    def post(self, topic: str, note: Any) -> None:
        self._ask("set", f"{self._name}/{topic}/{self._rank}", json.dumps(note))

    def collect(self, topic: str) -> list[Any]:
        deadline = time.monotonic() + self._timeout
        keys = {member: f"{self._name}/{topic}/{member}" for member in self._members}
        for member, key in keys.items():
            while not self._ask("check", [key]):  # The store's own wait ignores Ctrl-C.
                if time.monotonic() > deadline:
                    raise RankTimeoutError(
                        f"rank {self._rank} waited {self._timeout:g} s for rank {member} to load the model; every rank "
                        "must make the same calls, and if that one is only slow, set a larger timeout"
                    )
                time.sleep(0.005)
        return [json.loads(self._ask("get", key)) for key in keys.values()]

    def connect(self) -> Any:
        """A gloo group of the members, in which the job's other processes need take no part."""
        choose_interface()
        store = self._distributed.PrefixStore(f"{self._name}/gloo", self._store)
        rank, timeout = self._members.index(self._rank), timedelta(seconds=self._timeout)
        try:
            return self._distributed.ProcessGroupGloo(store, rank, len(self._members), timeout)
        except RuntimeError as error:
            raise ConfigError(
                f"rank {self._rank} could not reach the ranks on other hosts ({str(error).splitlines()[0]}); "
                "set GLOO_SOCKET_IFNAME to an interface that all hosts share"
            ) from error


def _threads(job: Job, cpus_here: list[list[int]]) -> int:
    """All the cores that the launcher has set aside for this process, or else its share of those it may use.

    `cpus_here` has what each of the process group's ranks on this host may run on.
    """
    cpus = [cpu for allowed in cpus_here for cpu in allowed]
    if len(cpus_here) > 1:
        is_bound = len(set(cpus)) == len(cpus)
    else:
        is_bound = len(cpus) * job.local_size <= (os.cpu_count() or 1)
    return max(1, _core.host_cores() // (1 if is_bound else job.local_size))


def _share_memory(devices: _core.DeviceOptions, rendezvous: Rendezvous, rank: int, cards: list[dict[str, Any]]) -> None:
    try:
        if rank > 0:
            devices.join_process_group(rank, len(cards), bytes.fromhex(cards[0]["address"]))
    finally:
        # The shared memory lasts only as long as rank 0, which must not fail and leave before all have mapped it.
        rendezvous.post("joined", None)
        if rank == 0:
            rendezvous.collect("joined")


def join_process_group(devices: _core.DeviceOptions, job: Job, members: Sequence[int]) -> None:
    """Makes `devices` one rank of the model that `members` of the job run together."""
    devices.validate()
    cpus = sorted(os.sched_getaffinity(0))
    if len(members) == 1:
        devices.threads = devices.threads or _threads(job, [cpus])
        return
    rank = members.index(job.rank)
    address = devices.create_process_group(len(members)) if rank == 0 else b""
    rendezvous = Rendezvous(job, members, devices.timeout)
    rendezvous.post(
        "card", {"version": shardwise.__version__, "place": _place(), "cpus": cpus, "address": address.hex()}
    )
    cards = rendezvous.collect("card")
    for member, card in zip(members, cards, strict=True):
        if card["version"] != cards[0]["version"]:
            raise ConfigError(
                f"ranks {members[0]} and {member} run shardwise {cards[0]['version']} and {card['version']}; "
                "install one release on all hosts"
            )
    places = [card["place"] for card in cards]
    if len(set(places)) == 1:
        _share_memory(devices, rendezvous, rank, cards)
    else:
        from shardwise.distributed.relay import GlooRelay

        group = rendezvous.connect()
        GlooRelay(devices.span_hosts(rank, [places.index(place) for place in places]), group, devices.timeout)
    cpus_here = [card["cpus"] for card in cards if card["place"] == places[rank]]
    devices.threads = devices.threads or _threads(job, cpus_here)


@contextlib.contextmanager
def reporting_failures(devices: _core.DeviceOptions) -> Iterator[None]:
    """If loading fails in this process, the others get the reason instead of waiting."""
    try:
        here = devices.ranks_here  # Another host may have other files.
        with sharing_checks(here.index(devices.first_rank), len(here)):
            yield
    except BaseException as error:
        reason = str(error).encode(errors="replace").decode() or type(error).__name__
        devices.leave_process_group(f"could not load the model: {reason}")
        raise
