"""Qwen3.5-MoE, for text: Qwen3.5 with the experts of Qwen2-MoE in every layer."""

import dataclasses

from shardwise._core import ModelSpec, MoeSpec
from shardwise.families import experts, qwen2_moe, qwen3_5
from shardwise.families.blocks import mlp, moe
from shardwise.families.config import ConfigReader


def sparse_mlp(config: ConfigReader, *, normalizes: bool) -> MoeSpec:
    config.require("mlp_only_layers", [])
    return moe(
        mlp(config.size("moe_intermediate_size"), config.activation("hidden_act"), gated=True),
        experts=config.size("num_experts"),
        top_k=config.size("num_experts_per_tok"),
        normalizes=normalizes,
        **qwen2_moe.shared_expert(config),
    )


def _spec(config: ConfigReader) -> ModelSpec:
    config.require("norm_topk_prob", True)
    return qwen3_5.spec_with(config, [sparse_mlp(config, normalizes=True)] * config.size("num_hidden_layers"))


FAMILY = dataclasses.replace(
    qwen3_5.FAMILY,
    model_type="qwen3_5_moe_text",
    spec=_spec,
    modules={**qwen3_5.MODULES, **qwen2_moe.EXPERTS},
    irrelevant=experts.IRRELEVANT,
)
