"""What a family consists of."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardwise import _core
from shardwise.families.config import ConfigReader


class Fusion(enum.Enum):
    """How one matrix holds queries, keys and values, or gates and up projections."""

    STACKED = enum.auto()  # All of the first kind, then all of the next.
    BY_HEAD = enum.auto()  # For each key/value head: its queries, its key and its value.
    IN_QUARTERS = enum.auto()  # Four times: a quarter of the queries, of the values and of the keys.


@dataclass(frozen=True)
class Module:
    """Where a checkpoint keeps one canonical module's weight and bias."""

    name: str  # Without the base model's prefix. "{}" stands for the layer's number, and a second for the expert's.
    transposed: bool = False  # The weight is stored [inputs, outputs].
    fusion: Fusion | None = None
    skipped_rows: int = 0
    all_experts: bool = False  # `name` is a whole tensor's, which is [experts, outputs, inputs].


@dataclass(frozen=True)
class Family:
    model_type: str
    spec: Callable[[ConfigReader], _core.ModelSpec]
    prefix: str  # Of the base model's tensors. A checkpoint may lack it.
    # By canonical name, with a tuple for alternatives. A fused matrix is listed once, as "qkv" or "gate_up".
    modules: Mapping[str, str | Module | tuple[str | Module, ...]]
    irrelevant: frozenset[str] = frozenset()  # Config fields that cannot change the logits.
    positions_skip_padding: bool = False  # How transformers numbers tokens when it is given no position ids.
    positions_follow_pad_id: bool = False  # It counts them from that id, and gives padding tokens that position.
    wrapper_prefixes: tuple[str, ...] = ()  # Of the same tensors inside a model with a vision tower, longest first.
    towers: tuple[str, ...] = ()  # The modules of such a model that text does not pass through.

    @property
    def prefixes(self) -> tuple[str, ...]:
        return (*self.wrapper_prefixes, self.prefix)

    def bare_name(self, tensor: str) -> str:
        return next((tensor.removeprefix(prefix) for prefix in self.prefixes if tensor.startswith(prefix)), tensor)

    def is_in_tower(self, tensor: str) -> bool:
        return self.bare_name(tensor).partition(".")[0] in self.towers

    def is_in_body(self, tensor: str) -> bool:
        """Whether it lies in a part that the engine runs, as against a task head, a pooler or a tower."""
        listed = (each for entry in self.modules.values() for each in (entry if isinstance(entry, tuple) else (entry,)))
        roots = {(module if isinstance(module, str) else module.name).partition(".")[0] for module in listed}
        return self.bare_name(tensor).partition(".")[0] in roots
