"""Qwen2: Llama with biases on queries, keys and values, and windows in its later layers."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, make_spec, typed_layers
from shardwise.families.positions import rope_parameters, whole_rotary


def _spec(config: ConfigReader) -> ModelSpec:
    fields = llama.blocks(config)
    return make_spec(
        layers=typed_layers(config, fields["head_dim"] ** -0.5),
        qkv_bias=True,
        **whole_rotary(fields["head_dim"], rope_parameters(config)),
        **fields,
    )


# transformers has turned these into layer_types and sliding_window.
FAMILY = Family("qwen2", _spec, "model.", llama.MODULES, frozenset({"use_sliding_window", "max_window_layers"}))
