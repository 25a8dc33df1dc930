"""Llama: RMS norms, a gated MLP, grouped key/value heads and scaled rotary. Many families start from it."""

from typing import Any

from shardwise._core import ModelSpec, NormKind
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, make_spec, uniform_layers
from shardwise.families.positions import rope_parameters, whole_rotary


def sizes(config: ConfigReader) -> dict[str, Any]:
    """The fields that configs in Llama's style have in common."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    return {
        "vocabulary": config.size("vocab_size"),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.size("num_key_value_heads", heads),
        "head_dim": config.size("head_dim", hidden // heads),
        "mlp": config.size("intermediate_size"),
        "tied_head": config.tie_word_embeddings,
    }


def blocks(config: ConfigReader, activation: str = "hidden_act") -> dict[str, Any]:
    """Those, with its norms and its MLP."""
    norms = {"norm": NormKind.RMS, "norm_epsilon": config.rms_norm_eps, "norm_bias": False}
    return sizes(config) | norms | {"activation": config.activation(activation), "gated_mlp": True}


def _spec(config: ConfigReader) -> ModelSpec:
    fields = blocks(config)
    return make_spec(
        layers=uniform_layers(config.size("num_hidden_layers"), fields["head_dim"]),
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        **whole_rotary(fields["head_dim"], rope_parameters(config)),
        **fields,
    )


MODULES = {
    "tokens": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "attention_out": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}

FAMILY = Family("llama", _spec, "model.", MODULES, irrelevant=frozenset({"pretraining_tp"}))
