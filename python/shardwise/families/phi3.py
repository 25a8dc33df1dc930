"""Phi-3: Llama with fused matrices, a window, and rotary that may be partial or switch for long contexts."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Fusion, Module, make_spec, sliding_window, uniform_layers
from shardwise.families.positions import partial_rotary, rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    fields = llama.blocks(config)
    layers = uniform_layers(config.size("num_hidden_layers"), fields["head_dim"], sliding_window(config))
    return make_spec(layers=layers, **partial_rotary(fields["head_dim"], rope_parameters(config)), **fields)


_FUSED = {
    "qkv": Module("layers.{}.self_attn.qkv_proj", fusion=Fusion.STACKED),
    "gate_up": Module("layers.{}.mlp.gate_up_proj", fusion=Fusion.STACKED),
}

FAMILY = Family("phi3", _spec, "model.", {**llama.MODULES, **_FUSED})
