"""The links between ranks, what each way of splitting sends over them, and which split suits them.

M is the size of a step's residual: tokens x hidden x 4 bytes. Every time here is a prediction.
"""

import enum
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise import _core

PROMPT_TOKENS = 2048  # Of the prompt that advice is about.


class Link(enum.IntEnum):
    """From the fastest to the slowest."""

    SAME_CARD = enum.auto()
    NVLINK = enum.auto()
    PCIE_PEER = enum.auto()
    HOST_MEMORY = enum.auto()
    NETWORK = enum.auto()

    @property
    def words(self) -> str:
        return _WORDS[self]


_WORDS = {
    Link.SAME_CARD: "one card's memory",
    Link.NVLINK: "NVLink",
    Link.PCIE_PEER: "PCIe",
    Link.HOST_MEMORY: "host memory",
    Link.NETWORK: "the network",
}

Topology = Callable[[int, int], Link]  # The link between two ranks.


@dataclass(frozen=True)
class Speed:
    bytes_per_second: float  # Into one card.
    latency: float  # Seconds for an exchange of next to nothing.


# Assumed: an H100's NVLink at 370 of its nominal 450 GB/s, 16 lanes of PCIe 4, and a network of 100 Gb/s.
# SGLang measured 3.7 to 5.9 us for a small all-reduce on 2 to 8 H100s with NVLink. The other latencies are guesses.
SPEEDS = {
    Link.NVLINK: Speed(370e9, 5.9e-6),
    Link.PCIE_PEER: Speed(25e9, 10e-6),
    Link.HOST_MEMORY: Speed(25e9, 15e-6),
    Link.NETWORK: Speed(12.5e9, 30e-6),
}


@dataclass(frozen=True)
class Split:
    tp: int
    pp: int = 1

    def __str__(self) -> str:
        counts = [f"{name}={count}" for name, count in (("tp", self.tp), ("pp", self.pp)) if count > 1]
        return " with ".join(counts) or "one rank"

    @property
    def ranks(self) -> int:
        return self.tp * self.pp


def residual_bytes(spec: _core.ModelSpec, tokens: int) -> int:
    return 4 * tokens * spec.hidden


def all_reduces(spec: _core.ModelSpec) -> int:
    """In a step: one for each block, and one for the embedding."""
    return sum(map(len, spec.layers)) + 1


def all_reduce_bytes(residual: int, ranks: int, link: Link) -> float:
    """A rank's traffic in a two-shot all-reduce: float32 partial sums to their owner, and 16-bit normed rows back.

    Through host memory, a rank writes and reads in turn, and both count.
    """
    if ranks == 1:
        return 0
    others = (ranks - 1) / ranks
    return residual * (2 * others + 0.5 if link is Link.HOST_MEMORY else 1.5 * others)


def tp_seconds(spec: _core.ModelSpec, tokens: int, ranks: int, link: Link) -> float:
    """What the exchanges add to a step. Sampling takes two small ones."""
    speed, each = SPEEDS[link], all_reduce_bytes(residual_bytes(spec, tokens), ranks, link)
    return all_reduces(spec) * each / speed.bytes_per_second + (all_reduces(spec) + 2) * speed.latency


def boundary_seconds(spec: _core.ModelSpec, tokens: int, link: Link) -> float:
    """For a stage to pass M on to the next."""
    speed, crossings = SPEEDS[link], 2 if link is Link.HOST_MEMORY else 1
    return speed.latency + crossings * residual_bytes(spec, tokens) / speed.bytes_per_second


def link_between(ordinal: int, other: int) -> Link:
    """Of two GPUs of this machine."""
    return Link[_core.link_between(ordinal, other).name]


def find_topology(names: Sequence[str]) -> Topology | None:
    """`names` are the devices of this host's ranks, and further ranks are on like hosts. "cuda" is the rank's own.

    None unless all are GPUs that this process can see.
    """
    ordinals = {f"cuda:{ordinal}": ordinal for ordinal in range(_core.count_gpus().count)}
    names = [f"cuda:{rank}" if name == "cuda" else name for rank, name in enumerate(names)]
    if not set(names) <= ordinals.keys():
        return None

    def between(rank: int, other: int) -> Link:
        (host, here), (other_host, there) = divmod(rank, len(names)), divmod(other, len(names))
        return link_between(ordinals[names[here]], ordinals[names[there]]) if host == other_host else Link.NETWORK

    return between


def slowest_link(topology: Topology, split: Split) -> Link:
    """Of those that the split's all-reduces cross. A stage has neighbouring ranks."""
    stages = (range(first, first + split.tp) for first in range(0, split.ranks, split.tp))
    pairs = (pair for stage in stages for pair in itertools.combinations(stage, 2))
    return max(itertools.starmap(topology, pairs), default=Link.SAME_CARD)


def suited_split(spec: _core.ModelSpec, ranks: int, topology: Topology) -> Split:
    """The fewest stages that keep all-reduces off PCIe and the network, or none if the model has too few layers."""
    splits = (Split(ranks // pp, pp) for pp in range(1, min(ranks, len(spec.layers)) + 1) if ranks % pp == 0)
    return next((split for split in splits if slowest_link(topology, split) <= Link.NVLINK), Split(ranks))


def _trade_off(spec: _core.ModelSpec, split: Split, link: Link, staged: Split) -> str:
    tokens = min(PROMPT_TOKENS, spec.context)
    residual = residual_bytes(spec, tokens)
    sent = all_reduces(spec) * all_reduce_bytes(residual, split.tp, link) / split.pp
    decodes = "may still decode" if link is Link.NETWORK else "still decodes"
    return (
        f"for a prompt of {tokens:,} tokens, {split} moves {_core.format_bytes(round(sent))} a rank through "
        f"{link.words}, where a stage passes on {_core.format_bytes(residual)}; {staged} is predicted to prefill "
        f"faster and serve more requests, while {split} {decodes} a single one faster"
    )


def recommendation(spec: _core.ModelSpec, ranks: int, topology: Topology | None) -> tuple[Split | None, str]:
    """For several ranks on GPUs: the split that suits their links if those are known, and why."""
    whole = Split(ranks)
    if topology is None:
        return None, (
            f"The links are unknown. Over NVLink use {whole}. Over PCIe, host memory or a network, pipeline stages "
            "(pp) are predicted to prefill faster and serve more requests, while tp decodes a single one faster."
        )
    link, suited = slowest_link(topology, whole), suited_split(spec, ranks, topology)
    if link is Link.SAME_CARD:
        return None, "The ranks share one card, so no split is faster than one rank."
    if link is Link.NVLINK:
        return whole, f"{whole} suits these links: over NVLink it is predicted to speed up both prefill and decoding."
    if suited == whole:
        return whole, f"Stages would suit {link.words}, but the model has too few layers for them; use {whole}."
    return suited, f"{suited} suits these links: {_trade_off(spec, whole, link, suited)}."


def _through_host(_rank: int, _other: int) -> Link:
    return Link.HOST_MEMORY


def advice(
    spec: _core.ModelSpec, placed: _core.DeviceOptions, device: Any = None, *, through_host: bool = False
) -> str | None:
    """One line for rank 0, if all-reduces cross a link on which stages are faster.

    `device` is `load`'s. `through_host` says that the engine took host memory, whatever link the driver reports.
    """
    split = Split(placed.stage_ranks, placed.stages)
    if placed.first_rank > 0 or split.tp == 1 or not placed.on_gpu:
        return None
    names = placed.names
    if len(names) < split.ranks:  # Ranks are processes, and each knows only its own device.
        listed = isinstance(device, Sequence) and not isinstance(device, str)
        names = [str(device[rank] if listed else device or "cuda") for rank in placed.ranks_here]
    topology = _through_host if through_host else find_topology(names)
    if topology is None or (link := slowest_link(topology, split)) <= Link.NVLINK:
        return None
    suited = suited_split(spec, split.ranks, topology)
    return f"shardwise: {_trade_off(spec, split, link, suited)}" if suited.pp > 1 else None
