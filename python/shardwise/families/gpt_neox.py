"""GPT-NeoX and Pythia: partial rotary, and blocks that may be parallel."""

from shardwise._core import BlockLayout, ModelSpec
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Fusion, Module, head_size, make_spec, uniform_layers
from shardwise.families.positions import partial_rotary, rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = head_size(hidden, heads)
    if config.get("head_dim", head_dim) != head_dim:
        raise config.refusal("head_dim", config.head_dim, f"this family's heads have {head_dim} dimensions")
    return make_spec(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        heads=heads,
        mlp=config.size("intermediate_size"),
        layers=uniform_layers(config.size("num_hidden_layers"), head_dim),
        block=BlockLayout.PARALLEL if config.use_parallel_residual else BlockLayout.SEQUENTIAL,
        activation=config.activation("hidden_act"),
        norm_epsilon=config.layer_norm_eps,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        mlp_bias=True,
        tied_head=config.tie_word_embeddings,
        **partial_rotary(head_dim, rope_parameters(config)),
    )


FAMILY = Family(
    model_type="gpt_neox",
    spec=_spec,
    prefix="gpt_neox.",
    modules={
        "tokens": "embed_in",
        "attention_norm": "layers.{}.input_layernorm",
        "qkv": Module("layers.{}.attention.query_key_value", fusion=Fusion.BY_HEAD),
        "attention_out": "layers.{}.attention.dense",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "up": "layers.{}.mlp.dense_h_to_4h",
        "down": "layers.{}.mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": ("embed_out", "lm_head"),
    },
)
