"""Qwen3-Next: Qwen3.5's layers with Qwen2-MoE's experts, and projections that are fused by key head."""

from shardwise._core import ModelSpec
from shardwise.families import experts, qwen2_moe, qwen3_5
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Fusion, fused


def _spec(config: ConfigReader) -> ModelSpec:
    return qwen3_5.spec_with(config, qwen2_moe.feeds(config))


MODULES = {
    **qwen3_5.MODULES,
    **qwen2_moe.EXPERTS,
    **fused(
        "layers.{}.linear_attn.in_proj_qkvz", ("scan_query", "scan_key", "scan_value", "scan_gate"), Fusion.BY_KEY_HEAD
    ),
    **fused("layers.{}.linear_attn.in_proj_ba", ("scan_strength", "scan_step"), Fusion.BY_KEY_HEAD),
}

FAMILY = Family("qwen3_next", _spec, "model.", MODULES, experts.IRRELEVANT, towers=("mtp",))
