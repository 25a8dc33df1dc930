"""Builds the blocks of a spec. Their fields are those of src/model/block_specs.hpp."""

from typing import Any, TypeVar, cast

from shardwise._core import (
    AttentionSpec,
    CompressedAttentionSpec,
    IndexerSpec,
    LatentAttentionSpec,
    LayerInputSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NgramSpec,
    ParallelSpec,
    RotarySpec,
    RouterScore,
    RouterSpec,
    ScanSpec,
    ShortConvSpec,
    StreamsSpec,
    TemperatureSpec,
)
from shardwise.errors import ConfigError
from shardwise.families.config import ConfigReader

Block = (
    AttentionSpec
    | LatentAttentionSpec
    | ScanSpec
    | ShortConvSpec
    | MlpSpec
    | MoeSpec
    | ParallelSpec
    | LayerInputSpec
    | CompressedAttentionSpec
    | NgramSpec
)
_Spec = TypeVar(
    "_Spec", bound=Block | IndexerSpec | RotarySpec | RouterSpec | StreamsSpec | TemperatureSpec | ModelSpec
)


def changed(spec: _Spec, **fields: Any) -> _Spec:
    copy: Any = spec.copy()
    for name, value in fields.items():
        try:
            setattr(copy, name, value)
        except TypeError:
            raise ConfigError(f"the model's config gives {name}={value!r}, which cannot be used; correct it") from None
    return cast(_Spec, copy)


def make_spec(*, hidden: int, **fields: Any) -> ModelSpec:
    """The embedding is as wide as the model, unless told otherwise."""
    return changed(ModelSpec(), **{"hidden": hidden, "embedding": hidden, **fields})


def attention(heads: int, head_dim: int, *, bias: bool = False, **fields: Any) -> AttentionSpec:
    """By default each head has its own keys and values, and scores are scaled in the usual way."""
    usual = {"kv_heads": heads, "scale": max(head_dim, 1) ** -0.5, "qkv_bias": bias, "out_bias": bias}
    return changed(AttentionSpec(), heads=heads, head_dim=head_dim, **usual | fields)


def mlp(width: int, activation: Any, **fields: Any) -> MlpSpec:
    return changed(MlpSpec(), width=width, activation=activation, **fields)


def moe(expert: MlpSpec, **fields: Any) -> MoeSpec:
    return changed(MoeSpec(), expert=expert, **fields)


def router(**fields: Any) -> RouterSpec:
    return changed(RouterSpec(), **fields)


def sigmoid_router(**fields: Any) -> RouterSpec:
    return router(score=RouterScore.SIGMOID, **fields)


def temperature(gain: float, period: int, lead: int = 0) -> TemperatureSpec:
    return changed(TemperatureSpec(), gain=gain, period=period, lead=lead)


def require_silu(config: ConfigReader, name: str) -> None:
    if config.get(name) not in ("silu", "swish"):
        raise config.refusal(name, config.get(name), "a recurrent layer's convolution takes silu")


def parallel(attention: AttentionSpec, mlp: MlpSpec, *, shares_norm: bool) -> ParallelSpec:
    return changed(ParallelSpec(), attention=attention, mlp=mlp, shares_norm=shares_norm)


def head_size(hidden: int, heads: int) -> int:
    if hidden % heads != 0:
        raise ConfigError(f"the model's {heads} heads do not divide its hidden size of {hidden}; correct the config")
    return hidden // heads


def sliding_window(config: ConfigReader) -> int:
    return 0 if config.get("sliding_window") is None else config.size("sliding_window")


def layer_windows(config: ConfigReader) -> list[int]:
    """For a config that says which of its layers have a window."""
    is_unused = config.get("sliding_window") == 0 and "sliding_attention" not in config.get("layer_types", [])
    window = 0 if is_unused else sliding_window(config)
    windows = {"full_attention": 0} | ({"sliding_attention": window} if window else {})
    return [windows[kind] for kind in config.of_each_layer("layer_types", windows)]
