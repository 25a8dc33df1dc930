"""Llama: RMS norms, a gated MLP, grouped key/value heads and scaled rotary. Many families start from it."""

from typing import Any

from shardwise._core import AttentionSpec, MlpSpec, ModelSpec, NormKind
from shardwise.families.blocks import attention, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family
from shardwise.families.positions import Positions, rope_parameters, whole_rotary


def head_dim(config: ConfigReader) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


def positions(config: ConfigReader, kind_of_layer: str | None = None) -> Positions:
    return whole_rotary(head_dim(config), rope_parameters(config, kind_of_layer))


def grouped_attention(config: ConfigReader, **fields: Any) -> AttentionSpec:
    heads = config.size("num_attention_heads")
    return attention(heads, head_dim(config), kv_heads=config.size("num_key_value_heads", heads), **fields)


def gated_mlp(config: ConfigReader, activation: str = "hidden_act", **fields: Any) -> MlpSpec:
    return mlp(config.size("intermediate_size"), config.activation(activation), gated=True, **fields)


def sizes(config: ConfigReader) -> dict[str, Any]:
    """The model's own fields that configs in Llama's style have in common."""
    return {
        "vocabulary": config.size("vocab_size"),
        "hidden": config.size("hidden_size"),
        "tied_head": config.get("tie_word_embeddings", False),
    }


def rms_model(config: ConfigReader, epsilon: str = "rms_norm_eps", **fields: Any) -> ModelSpec:
    return make_spec(**sizes(config), norm=NormKind.RMS, norm_epsilon=config.get(epsilon), norm_bias=False, **fields)


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = positions(config)
    layer = [
        grouped_attention(config, bias=config.attention_bias, rotary=rotary),
        gated_mlp(config, bias=config.mlp_bias),
    ]
    return rms_model(config, context=context, layers=[layer] * config.size("num_hidden_layers"))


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
