"""The least time that a step can take with some weights in host memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwise import _core

Placement = Sequence[Sequence[_core.PlacedWeights]]  # For each rank, stage by stage.


@dataclass(frozen=True)
class Rates:
    """In bytes a second."""

    host: float  # That all of its cores read together.
    card: float
    bus: float  # To one card.


@dataclass(frozen=True)
class Bounds:
    """In milliseconds."""

    step: float  # Of a lone row.
    transfer: float  # Of all offloaded matrices, which a step of many rows needs.


def offloads(placement: Placement) -> bool:
    return any(each.read_on_host for rank in placement for each in rank)


def bounds(placement: Placement, tp: int, rates: Rates, *, streams: bool) -> Bounds:
    """Ranks are taken to share one host, and to have a card and a bus each. With `streams` the CPU does nothing."""

    def slowest_of_each_stage(sizes: list[float]) -> list[float]:
        return [max(sizes[first : first + tp]) for first in range(0, len(sizes), tp)]

    on_card = [sum(each.read_on_device for each in rank) for rank in placement]
    on_host = [sum(each.read_on_host for each in rank) for rank in placement]
    matrices = [float(sum(each.on_host for each in rank if each.read_on_host)) for rank in placement]
    stages = len(placement) // tp  # Each has its share of the cores.
    host = sum(slowest_of_each_stage(on_host)) / rates.bus if streams else stages * sum(on_host) / rates.host
    card = sum(slowest_of_each_stage(on_card)) / rates.card
    return Bounds(1000 * (host + card), 1000 * max(matrices) / rates.bus)
