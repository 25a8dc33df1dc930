"""Gemma 2: norms on both sides of attention and the MLP, windows in some layers, and capped scores and logits."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, make_spec, typed_layers
from shardwise.families.positions import rope_parameters, whole_rotary


def _spec(config: ConfigReader) -> ModelSpec:
    config.refuse_if_set("use_bidirectional_attention", "it runs this family causally")
    fields = llama.blocks(config, "hidden_activation")
    return make_spec(
        layers=typed_layers(config, config.positive("query_pre_attn_scalar", fields["head_dim"]) ** -0.5),
        norm_offset=1,
        output_norms=True,
        embedding_scale=fields["hidden"] ** 0.5,
        score_cap=config.positive("attn_logit_softcapping"),
        logit_cap=config.positive("final_logit_softcapping"),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        **whole_rotary(fields["head_dim"], rope_parameters(config, "full_attention")),
        **fields,
    )


MODULES = llama.MODULES | {
    "attention_out_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "down_norm": "layers.{}.post_feedforward_layernorm",
}

FAMILY = Family("gemma2", _spec, "model.", MODULES)
