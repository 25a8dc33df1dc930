"""Gemma 4 Unified, for text: Gemma 4 without experts or tables in its layers."""

import dataclasses

from shardwise._core import ModelSpec
from shardwise.families import gemma4
from shardwise.families.config import ConfigReader


def _spec(config: ConfigReader) -> ModelSpec:
    for name in ("enable_moe_block", "hidden_size_per_layer_input"):
        config.refuse_if_set(name, "only gemma4 has that")
    return gemma4.FAMILY.spec(config)


FAMILY = dataclasses.replace(
    gemma4.FAMILY, model_type="gemma4_unified_text", spec=_spec, towers=(*gemma4.FAMILY.towers, "vision_embedder")
)
