"""Qwen3-VL-MoE, for text: Qwen3-MoE whose stacked experts may be stored transposed."""

import dataclasses

from shardwise._core import ModelSpec
from shardwise.families import experts, qwen3_moe, qwen3_vl
from shardwise.families.config import ConfigReader


def _spec(config: ConfigReader) -> ModelSpec:
    config.require("norm_topk_prob", True)
    return qwen3_moe.spec_with(config, normalizes=True)


FAMILY = dataclasses.replace(
    qwen3_vl.FAMILY,
    model_type="qwen3_vl_moe_text",
    spec=_spec,
    modules={**qwen3_moe.FAMILY.modules, **experts.stacked_or_apart("layers.{}.mlp.experts", transposed=None)},
    irrelevant=experts.IRRELEVANT,
)
