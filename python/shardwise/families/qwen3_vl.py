"""Qwen3-VL, for text: Qwen3 without windows. Text has the same position on all three axes of its rotary."""

from shardwise._core import ModelSpec
from shardwise.families import llama, qwen3
from shardwise.families.config import ConfigReader
from shardwise.families.family import WRAPPER_PREFIXES, Family


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    attend = llama.grouped_attention(config, bias=config.attention_bias, head_norms=True, rotary=rotary)
    layers = [[attend, llama.gated_mlp(config)]] * config.size("num_hidden_layers")
    return llama.rms_model(config, context=context, layers=layers)


FAMILY = Family(
    "qwen3_vl_text",
    _spec,
    "model.",
    qwen3.FAMILY.modules,
    has_position_axes=True,
    other_prefixes=WRAPPER_PREFIXES,
    towers=("visual",),
)
