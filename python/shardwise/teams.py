"""Brings together the processes that run one model. From then on they talk through shared memory."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise.errors import ConfigError, RankTimeoutError, StateError
from shardwise.job import Job, start_distributed


def members_of_group(job: Job, tp: int) -> list[int]:
    """A job with more processes than `tp` runs the model several times, on neighbouring ranks."""
    if job.size % tp != 0:
        raise ConfigError(
            f"the launcher started {job.size} processes, which cannot form groups of {tp} ranks; "
            f"start a multiple of {tp}, or use {job.size} ranks"
        )
    first = job.rank - job.rank % tp
    return list(range(first, first + tp))


def _place() -> str:
    """Equal for processes that can map each other's memory."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"


def _swap_cards(job: Job, members: Sequence[int], card: dict[str, Any], timeout: float) -> list[dict[str, Any]]:
    store = start_distributed(job, timeout).distributed_c10d._get_default_store()
    group = f"shardwise/{','.join(map(str, members))}"
    try:
        meeting = f"{group}/{store.add(f'{group}/meetings/{job.rank}', 1)}"
        store.set(f"{meeting}/{job.rank}", json.dumps(card))
        deadline = time.monotonic() + timeout
        for member in members:
            while not store.check([f"{meeting}/{member}"]):  # The store's own wait ignores Ctrl-C.
                if time.monotonic() > deadline:
                    raise RankTimeoutError(
                        f"rank {job.rank} waited {timeout:g} s for rank {member} to load the model; every rank must "
                        "make the same calls, and if that one is only slow, set a larger timeout"
                    )
                time.sleep(0.005)
        return [json.loads(store.get(f"{meeting}/{member}")) for member in members]
    except RuntimeError as error:
        raise StateError(f"rank {job.rank} lost touch with the job; see rank 0's output for the cause") from error


def _threads(job: Job, cards: list[dict[str, Any]]) -> int:
    """All the cores that the launcher has set aside for this process, or else its share of those it may use."""
    cpus = [cpu for card in cards for cpu in card["cpus"]]
    return max(1, _core.host_cores() // (1 if len(set(cpus)) == len(cpus) else job.local_size))


def join_team(devices: _core.DeviceOptions, job: Job, members: Sequence[int]) -> None:
    """Makes `devices` one rank of the model that `members` of the job run together."""
    devices.validate()
    if len(members) == 1:
        is_bound = len(os.sched_getaffinity(0)) * job.local_size <= (os.cpu_count() or 1)
        devices.threads = devices.threads or max(1, _core.host_cores() // (1 if is_bound else job.local_size))
        return
    rank = members.index(job.rank)
    address = devices.found_team(len(members)) if rank == 0 else b""
    card = {"place": _place(), "cpus": sorted(os.sched_getaffinity(0)), "address": address.hex()}
    cards = _swap_cards(job, members, card, devices.timeout)
    for member, other in zip(members, cards, strict=True):
        if other["place"] != cards[0]["place"]:
            raise ConfigError(
                f"ranks {members[0]} and {member} are on different hosts or in different containers, and the ranks of "
                "one model must share memory; use no more ranks for it than one host has"
            )
    if rank > 0:
        devices.join_team(rank, len(members), bytes.fromhex(cards[0]["address"]))
    devices.threads = devices.threads or _threads(job, cards)


@contextlib.contextmanager
def telling_team(devices: _core.DeviceOptions) -> Iterator[None]:
    """If loading fails in this process, the others get the reason instead of waiting."""
    try:
        yield
    except BaseException as error:
        reason = str(error).encode(errors="replace").decode() or type(error).__name__
        devices.leave_team(f"could not load the model: {reason}")
        raise
