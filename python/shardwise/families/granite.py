"""Granite: Llama with multipliers on embeddings, scores, branches and logits."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    scale = config.positive("attention_multiplier", 1)
    attend = llama.grouped_attention(config, bias=config.attention_bias, scale=scale, rotary=rotary)
    return llama.rms_model(
        config,
        context=context,
        layers=[[attend, llama.gated_mlp(config, bias=config.mlp_bias)]] * config.size("num_hidden_layers"),
        embedding_scale=config.positive("embedding_multiplier", 1),
        branch_scale=config.positive("residual_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1),
    )


FAMILY = Family("granite", _spec, "model.", llama.MODULES)
