"""GPT-NeoX and Pythia: partial rotary, and blocks that may be parallel."""

from shardwise._core import ModelSpec
from shardwise.families.blocks import attention, head_size, make_spec, mlp, parallel
from shardwise.families.config import ConfigReader
from shardwise.families.family import QKV, Family, Fusion, fused
from shardwise.families.positions import partial_rotary, rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = head_size(hidden, heads)
    if config.get("head_dim", head_dim) != head_dim:
        raise config.refusal("head_dim", config.head_dim, f"this family's heads have {head_dim} dimensions")
    rotary, context = partial_rotary(head_dim, rope_parameters(config))
    attend = attention(heads, head_dim, bias=config.attention_bias, rotary=rotary)
    feed = mlp(config.size("intermediate_size"), config.activation("hidden_act"), bias=True)
    layer = [parallel(attend, feed, shares_norm=False)] if config.use_parallel_residual else [attend, feed]
    return make_spec(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        layers=[layer] * config.size("num_hidden_layers"),
        norm_epsilon=config.layer_norm_eps,
        tied_head=config.tie_word_embeddings,
        context=context,
    )


FAMILY = Family(
    model_type="gpt_neox",
    spec=_spec,
    prefix="gpt_neox.",
    modules={
        "tokens": "embed_in",
        "attention_norm": "layers.{}.input_layernorm",
        **fused("layers.{}.attention.query_key_value", QKV, Fusion.BY_KEY_HEAD),
        "attention_out": "layers.{}.attention.dense",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "up": "layers.{}.mlp.dense_h_to_4h",
        "down": "layers.{}.mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": ("embed_out", "lm_head"),
    },
)
