"""Mistral: Llama with one window for all layers."""

from typing import Any

from shardwise._core import AttentionSpec, ModelSpec
from shardwise.families import llama
from shardwise.families.blocks import sliding_window
from shardwise.families.config import ConfigReader
from shardwise.families.family import WRAPPER_PREFIXES, Family


def windowed_attention(config: ConfigReader, **fields: Any) -> AttentionSpec:
    config.refuse_if_set("layer_types", "this family has one window for all layers")
    return llama.grouped_attention(config, window=sliding_window(config), **fields)


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    layer = [windowed_attention(config, rotary=rotary), llama.gated_mlp(config)]
    return llama.rms_model(config, context=context, layers=[layer] * config.size("num_hidden_layers"))


FAMILY = Family(
    model_type="mistral",
    spec=_spec,
    prefix="model.",
    modules=llama.MODULES,
    other_prefixes=WRAPPER_PREFIXES,
    towers=("vision_tower", "multi_modal_projector"),
)
