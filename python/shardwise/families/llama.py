"""Llama: RMS norms, a gated MLP, grouped key/value heads and scaled rotary."""

from shardwise._core import ModelSpec, NormKind
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, make_spec, uniform_layers
from shardwise.families.positions import rope_parameters, rotary_frequencies


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", hidden // heads)
    rope = rope_parameters(config)
    if rope["partial_rotary_factor"] != 1:
        raise config.refusal("partial_rotary_factor", rope["partial_rotary_factor"], "Llama rotates whole heads")
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        hidden=hidden,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=head_dim,
        mlp=config.size("intermediate_size"),
        layers=uniform_layers(config.size("num_hidden_layers"), head_dim),
        activation=config.activation("hidden_act"),
        gated_mlp=True,
        norm=NormKind.RMS,
        norm_epsilon=config.rms_norm_eps,
        norm_bias=False,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_head=config.tie_word_embeddings,
        rotary_frequencies=rotary_frequencies(head_dim, rope),
    )


FAMILY = Family(
    model_type="llama",
    spec=_spec,
    prefix="model.",
    modules={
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
    },
    irrelevant=frozenset({"pretraining_tp"}),
)
