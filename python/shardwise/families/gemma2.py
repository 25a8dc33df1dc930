"""Gemma 2: norms on both sides of attention and the MLP, windows in some layers, and capped scores and logits."""

from typing import Any

from shardwise._core import ModelSpec, RotarySpec
from shardwise.families import llama
from shardwise.families.blocks import changed, layer_windows
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def spec_with(config: ConfigReader, local_rotary: RotarySpec | None = None, **of_attention: Any) -> ModelSpec:
    config.refuse_if_set("use_bidirectional_attention", "it runs this family causally")
    rotary, context = llama.positions(config, "full_attention")
    scale = config.positive("query_pre_attn_scalar", llama.head_dim(config)) ** -0.5
    full = llama.grouped_attention(config, bias=config.attention_bias, scale=scale, rotary=rotary, **of_attention)
    local, feed = changed(full, rotary=local_rotary or rotary), llama.gated_mlp(config, "hidden_activation")
    return llama.rms_model(
        config,
        context=context,
        layers=[[changed(local, window=window) if window else full, feed] for window in layer_windows(config)],
        norm_offset=1,
        output_norms=True,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.positive("final_logit_softcapping"),
    )


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, score_cap=config.positive("attn_logit_softcapping"))


MODULES = llama.MODULES | {
    "attention_out_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "down_norm": "layers.{}.post_feedforward_layernorm",
}

FAMILY = Family("gemma2", _spec, "model.", MODULES)
