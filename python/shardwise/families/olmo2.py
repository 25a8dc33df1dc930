"""OLMo 2: norms after attention and the MLP instead of before, and norms that span all heads."""

from typing import Any

from shardwise._core import ModelSpec
from shardwise.families import gemma2, llama, qwen3
from shardwise.families.blocks import changed
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def spec_with(config: ConfigReader, layers: list[dict[str, Any]]) -> ModelSpec:
    """`layers` has the fields in which each one's attention differs."""
    rotary, context = llama.positions(config, "full_attention")
    attend = llama.grouped_attention(
        config, bias=config.attention_bias, head_norms=True, norms_span_heads=True, rotary=rotary
    )
    blocks = [[changed(attend, **fields), llama.gated_mlp(config)] for fields in layers]
    return llama.rms_model(config, context=context, layers=blocks, input_norms=False, output_norms=True)


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, [{}] * config.size("num_hidden_layers"))


FAMILY = Family("olmo2", _spec, "model.", gemma2.MODULES | qwen3.HEAD_NORMS)
