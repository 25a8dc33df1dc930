"""Where `plan` finds that an offloaded model's weights lie, and how fast it should then run."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwise import _core
from shardwise.bench.offloading import Rates, bounds, offloads

_ROLES = {
    _core.WeightRole.token_tables: "token tables",
    _core.WeightRole.routed_experts: "routed experts",
    _core.WeightRole.mlps: "MLPs and shared experts",
    _core.WeightRole.other_products: "attention, head and other matrices",
    _core.WeightRole.drafter: "drafter",
    _core.WeightRole.resident: "what always stays",
}
_USUAL_CARD, _USUAL_BUS = 1000e9, 25e9  # A large consumer card on PCIe 4.
_SHARE_OF_BOUND = 0.8


@dataclass(frozen=True)
class PlacedWeights:
    """Bytes, of all ranks together."""

    role: str
    on_card: int
    on_host: int


@dataclass(frozen=True)
class Speed:
    """A prediction for one request."""

    tokens_per_second: float
    most_prompt_tokens_per_second: float  # That the bus allows. The card's arithmetic may allow fewer.
    rates: Rates
    assumes_card: bool  # The machine has none, so its rates are usual ones.


@dataclass(frozen=True)
class Offloading:
    weights: list[PlacedWeights]
    kv_cache_bytes: int  # What each rank's cache has room for.
    needs_kv_cache_bytes: bool  # Loading would leave too little for this work, unless it is given that.
    speed: Speed | None  # None if only token tables leave the cards.


def _speed(ranks: Sequence[_core.RankPlan], devices: _core.DeviceOptions, *, reproducible: bool) -> Speed:
    has_card = _core.count_gpus().count > 0
    card = _core.EngineOptions().devices
    card.names = ["cuda:0"]
    rates = Rates(
        host=_core.ReadGauge(devices.threads or _core.host_cores()).measure(),
        card=_core.measure_gpu_read_rate(card) if has_card else _USUAL_CARD,
        bus=_core.measure_bus_rate(card) if has_card else _USUAL_BUS,
    )
    least = bounds([rank.weights for rank in ranks], devices.stage_ranks, rates, streams=reproducible)
    return Speed(1000 * _SHARE_OF_BOUND / least.step, 1000 * ranks[0].step_tokens / least.transfer, rates, not has_card)


def describe(
    ranks: Sequence[_core.RankPlan],
    usual: Sequence[_core.RankPlan],
    devices: _core.DeviceOptions,
    *,
    reproducible: bool,
) -> Offloading | None:
    """None if every rank holds all of its weights. `usual` is what a load does that knows nothing of the work."""
    rooms = [rank.cache_room for rank in ranks if rank.cache_room is not None]
    if not rooms:
        return None
    by_role = {role: [each for rank in ranks for each in rank.weights if each.role == role] for role in _ROLES}
    weights = [
        PlacedWeights(_ROLES[role], sum(each.on_device for each in placed), sum(each.on_host for each in placed))
        for role, placed in by_role.items()
        if placed
    ]
    is_slowed = offloads([rank.weights for rank in ranks])
    speed = _speed(ranks, devices, reproducible=reproducible) if is_slowed else None
    is_unusual = any(own.use.weights < other.use.weights for own, other in zip(ranks, usual, strict=True))
    return Offloading(
        weights, max(rank.use.kv_cache for rank in ranks) if is_unusual else min(rooms), is_unusual, speed
    )
