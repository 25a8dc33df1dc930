"""Phi-3: Llama with fused matrices, a window, and rotary that may be partial or switch for long contexts."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.blocks import sliding_window
from shardwise.families.config import ConfigReader
from shardwise.families.family import GATE_UP, QKV, Family, fused
from shardwise.families.positions import partial_rotary, rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = partial_rotary(llama.head_dim(config), rope_parameters(config))
    layer = [llama.grouped_attention(config, window=sliding_window(config), rotary=rotary), llama.gated_mlp(config)]
    return llama.rms_model(config, context=context, layers=[layer] * config.size("num_hidden_layers"))


_FUSED = {
    **fused("layers.{}.self_attn.qkv_proj", QKV),
    **fused("layers.{}.mlp.gate_up_proj", GATE_UP),
}

FAMILY = Family("phi3", _spec, "model.", {**llama.MODULES, **_FUSED})
