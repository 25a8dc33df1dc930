"""What a family consists of."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise import _core
from shardwise.errors import ConfigError
from shardwise.families.config import ConfigReader


class Fusion(enum.Enum):
    """How one matrix holds queries, keys and values."""

    STACKED = enum.auto()  # All queries, then all keys, then all values.
    BY_HEAD = enum.auto()  # Each head's query, key and value together.


@dataclass(frozen=True)
class Module:
    """Where a checkpoint keeps one canonical module's weight and bias."""

    name: str  # Without the base model's prefix. "{}" stands for the layer's number.
    transposed: bool = False  # The weight is stored [inputs, outputs].
    fusion: Fusion | None = None
    skipped_rows: int = 0
    also_named: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    model_type: str
    spec: Callable[[ConfigReader], _core.ModelSpec]
    prefix: str  # Of the base model's tensors. A checkpoint may lack it.
    modules: Mapping[str, str | Module]  # By canonical name. A fused matrix is listed once, as "qkv".
    irrelevant: frozenset[str]  # Config fields that cannot change the logits.
    positions_skip_padding: bool = False  # How transformers numbers tokens when it is given no position ids.


def make_spec(*, hidden: int, heads: int, **fields: Any) -> _core.ModelSpec:
    """A spec whose embedding is as wide as the model, and whose heads share out that width, unless told otherwise."""
    usual = {"hidden": hidden, "heads": heads, "embedding": hidden, "kv_heads": heads}
    if "head_dim" not in fields:
        usual["head_dim"] = head_size(hidden, heads)
    spec = _core.ModelSpec()
    for name, value in (usual | fields).items():
        try:
            setattr(spec, name, value)
        except TypeError:
            raise ConfigError(f"the model's config gives {name}={value!r}, which cannot be used; correct it") from None
    return spec


def head_size(hidden: int, heads: int) -> int:
    if hidden % heads != 0:
        raise ConfigError(f"the model's {heads} heads do not divide its hidden size of {hidden}; correct the config")
    return hidden // heads


def uniform_layers(count: int, head_dim: int) -> list[_core.LayerSpec]:
    """Layers that see all earlier tokens and scale their scores in the usual way."""
    return [_core.LayerSpec(head_dim**-0.5)] * count
