"""Qwen2: Llama with biases on queries, keys and values, and windows in its later layers."""

from typing import Any

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.blocks import changed, layer_windows
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def spec_with(config: ConfigReader, **of_attention: Any) -> ModelSpec:
    rotary, context = llama.positions(config)
    attend, feed = llama.grouped_attention(config, rotary=rotary, **of_attention), llama.gated_mlp(config)
    layers = [[changed(attend, window=window), feed] for window in layer_windows(config)]
    return llama.rms_model(config, context=context, layers=layers)


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, qkv_bias=True)


# transformers has turned these into layer_types and sliding_window.
FAMILY = Family("qwen2", _spec, "model.", llama.MODULES, frozenset({"use_sliding_window", "max_window_layers"}))
