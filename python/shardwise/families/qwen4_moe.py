"""Qwen4-MoE, for text: Qwen4 with Qwen3.5's experts, and embeddings of n-grams before some layers."""

import dataclasses

from shardwise._core import ModelSpec
from shardwise.families import experts, ngrams, qwen2_moe, qwen3_5_moe, qwen4
from shardwise.families.config import ConfigReader


def _spec(config: ConfigReader) -> ModelSpec:
    feed = qwen3_5_moe.sparse_mlp(config, normalizes=config.norm_topk_prob)
    return qwen4.spec_with(config, feed, ngrams.by_layer(config))


# They describe the prediction heads, transformers' cache and the files.
_IRRELEVANT = {"num_mtp_layers", "mtp_layer_types", "number_of_conv_states", "split_ngram_parts"}

FAMILY = dataclasses.replace(
    qwen4.FAMILY,
    model_type="qwen4_moe_text",
    spec=_spec,
    modules={**qwen4.MODULES, **qwen2_moe.EXPERTS, **ngrams.MODULES},
    irrelevant=experts.IRRELEVANT | _IRRELEVANT,
)
