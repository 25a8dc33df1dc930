"""What a family consists of."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwise import _core
from shardwise.families.config import ConfigReader

QKV = ("query", "key", "value")
GATE_UP = ("gate", "up")
WRAPPER_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.")


class Fusion(enum.Enum):
    """How the rows of one tensor are shared among several canonical parts. In each turn every part has some."""

    STACKED = enum.auto()  # One turn: all of the first part, then all of the next.
    BY_KEY_HEAD = enum.auto()  # A turn for each key head, with the rows of the heads that share it.
    BY_HEAD = enum.auto()  # A turn for each query head.
    IN_QUARTERS = enum.auto()
    ALTERNATING = enum.auto()  # A turn for each row.


class Axis(enum.IntEnum):
    OUTPUTS = 0
    INPUTS = 1


@dataclass(frozen=True)
class Module:
    """Where a checkpoint keeps one canonical module's weight and bias."""

    name: str  # Without the base model's prefix. "{}" stands for the layer's number, and a second for the expert's.
    transposed: bool | None = False  # The weight is stored [inputs, outputs]. None leaves it to the shape.
    parts: tuple[str, ...] = ()  # The canonical modules that share the tensor's rows, in order.
    fusion: Fusion = Fusion.STACKED
    flipped: tuple[str, ...] = ()  # The parts whose canonical form has each turn's rows transposed.
    skipped_rows: int = 0
    is_bare: bool = False  # `name` is the tensor's own, with no ".weight" after it.
    unit_axes: tuple[int, ...] = ()  # Further axes that it is stored with, each of size 1.
    holds_ids: bool = False  # A table of experts' numbers.
    in_parts: str = ""  # The name of each run of its rows, if files may cut it. A second "{}" numbers them.
    all_experts: bool = False  # `name` is that of a tensor [experts, ...]. Its biases add "_bias".
    all_layers: Axis | None = None  # Along which the layers have equal shares of one matrix.
    is_depthwise: bool = False  # A convolution's weight, [channels, 1, taps].

    def tensor_name(self, numbers: Sequence[str], parameter: str) -> str:
        name = self.name.format(*numbers)
        if not (self.is_bare or self.all_experts):
            return f"{name}.{parameter}"
        return name if parameter == "weight" else f"{name}_{parameter}"


# By canonical name, with a tuple for alternatives.
Modules = Mapping[str, str | Module | tuple[str | Module, ...]]


def fused(name: str, parts: tuple[str, ...], fusion: Fusion = Fusion.STACKED, **fields: Any) -> dict[str, Module]:
    return dict.fromkeys(parts, Module(name, parts=parts, fusion=fusion, **fields))


def bare(name: str, **fields: Any) -> Module:
    return Module(name, is_bare=True, **fields)


def either(*layouts: Modules) -> Modules:
    """Each role's entries in all of the layouts, as alternatives."""
    entries: dict[str, list[str | Module]] = {}
    for layout in layouts:
        for role, entry in layout.items():
            entries.setdefault(role, []).extend(entry if isinstance(entry, tuple) else [entry])
    return {role: tuple(dict.fromkeys(listed)) for role, listed in entries.items()}


@dataclass(frozen=True)
class Family:
    model_type: str
    spec: Callable[[ConfigReader], _core.ModelSpec]
    prefix: str  # Of the base model's tensors. A checkpoint may lack it.
    modules: Modules
    irrelevant: frozenset[str] = frozenset()  # Config fields that cannot change the logits.
    positions_skip_padding: bool = False  # How transformers numbers tokens when it is given no position ids.
    positions_follow_pad_id: bool = False  # It counts them from that id, and gives padding tokens that position.
    has_position_axes: bool = False  # It takes a position on each axis of an image. Those of text are all the same.
    other_prefixes: tuple[str, ...] = ()  # Of the same tensors, as inside a model with a vision tower. Longest first.
    other_layer_list: str = ""  # What some files have in place of "layers".
    towers: tuple[str, ...] = ()  # Modules that the next token's logits do not pass through.
    leftovers: tuple[str, ...] = ()  # The ends of modules that published files hold even where no layer has them.
    varying: frozenset[str] = frozenset()  # The config fields that may differ between layers.
    # The linear layers of a sequence classifier, each with PyTorch's name for the activation after it.
    classifier: tuple[tuple[str, str], ...] = (("score", "Identity"),)

    @property
    def prefixes(self) -> tuple[str, ...]:
        return (*self.other_prefixes, self.prefix)

    def bare_name(self, tensor: str) -> str:
        return next((tensor.removeprefix(prefix) for prefix in self.prefixes if tensor.startswith(prefix)), tensor)

    def is_in_tower(self, tensor: str) -> bool:
        return self.bare_name(tensor).partition(".")[0] in self.towers

    def is_in_body(self, tensor: str) -> bool:
        """Whether it lies in a part that the engine runs, as against a task head, a pooler or a tower."""
        return self.bare_name(tensor).partition(".")[0] in {module.name.partition(".")[0] for module in self._listed()}

    def bare_names(self) -> set[str]:
        """The last part of each name that is a tensor's own. A live model holds some of those as buffers."""
        return {module.name.rpartition(".")[2] for module in self._listed() if module.is_bare}

    def _listed(self) -> list[Module]:
        return [module for role in self.modules for module in self.alternatives(role)]

    def alternatives(self, role: str) -> list[Module]:
        entry = self.modules.get(role, ())
        listed = entry if isinstance(entry, tuple) else (entry,)
        modules = [Module(each) if isinstance(each, str) else each for each in listed]
        inside = [module for module in modules if self.other_layer_list and module.name.startswith("layers.")]
        return modules + [replace(each, name=each.name.replace("layers", self.other_layer_list, 1)) for each in inside]
