"""BLOOM: ALiBi, and a norm on the embedding."""

from shardwise._core import Activation, ModelSpec, NormPlacement
from shardwise.families.blocks import attention, head_size, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import QKV, Family, Fusion, fused
from shardwise.families.positions import LONGEST_CONTEXT, alibi_slopes


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("hidden_size"), config.size("n_head")
    kept = config.apply_residual_connection_post_layernorm
    if config.slow_but_exact and config.pretraining_tp > 1:  # transformers then drops the projections' biases.
        raise config.refusal("slow_but_exact", True, "set it to false")
    attend = attention(heads, head_size(hidden, heads), bias=True, alibi_slopes=alibi_slopes(heads))
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=LONGEST_CONTEXT,  # ALiBi sets no limit.
        hidden=hidden,
        layers=[[attend, mlp(4 * hidden, Activation.GELU_TANH, bias=True)]] * config.size("n_layer"),
        norm_placement=NormPlacement.BEFORE_KEPT if kept else NormPlacement.BEFORE,
        norm_epsilon=config.layer_norm_epsilon,
        embedding_norm=True,
        tied_head=config.tie_word_embeddings,
    )


FAMILY = Family(
    model_type="bloom",
    spec=_spec,
    prefix="transformer.",
    modules={
        "tokens": "word_embeddings",
        "embedding_norm": "word_embeddings_layernorm",
        "attention_norm": "h.{}.input_layernorm",
        **fused("h.{}.self_attention.query_key_value", QKV, Fusion.BY_KEY_HEAD),
        "attention_out": "h.{}.self_attention.dense",
        "mlp_norm": "h.{}.post_attention_layernorm",
        "up": "h.{}.mlp.dense_h_to_4h",
        "down": "h.{}.mlp.dense_4h_to_h",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    irrelevant=frozenset({"pretraining_tp"}),  # It acts only through slow_but_exact.
)
