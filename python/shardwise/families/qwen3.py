"""Qwen3: Qwen2 with norms on queries and keys."""

from shardwise._core import ModelSpec
from shardwise.families import llama, qwen2
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    return qwen2.spec_with(config, bias=config.attention_bias, head_norms=True)


HEAD_NORMS = {"query_norm": "layers.{}.self_attn.q_norm", "key_norm": "layers.{}.self_attn.k_norm"}

FAMILY = Family("qwen3", _spec, "model.", llama.MODULES | HEAD_NORMS, qwen2.FAMILY.irrelevant)
