"""Falcon: one, some or all key/value heads, blocks that may be parallel, and rotary or ALiBi."""

from shardwise._core import AttentionSpec, MlpSpec, ModelSpec
from shardwise.families.blocks import Block, attention, changed, head_size, make_spec, mlp, parallel
from shardwise.families.config import ConfigReader
from shardwise.families.family import QKV, Family, Fusion, fused
from shardwise.families.positions import alibi_slopes, rope_parameters, whole_rotary


def _layer(config: ConfigReader, attend: AttentionSpec, feed: MlpSpec) -> list[Block]:
    is_new = config.new_decoder_architecture
    norms = config.get("num_ln_in_parallel_attn", 2 if is_new else 1)
    if not config.parallel_attn:
        if is_new:
            raise config.refusal("parallel_attn", False, "the new decoder architecture is parallel")
        return [attend, feed]
    if norms not in ((1, 2) if is_new else (1,)):
        raise config.refusal("num_ln_in_parallel_attn", norms, "use 1, or 2 with the new decoder architecture")
    return [parallel(attend, feed, shares_norm=norms == 1)]


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim, groups = head_size(hidden, heads), config.size("num_kv_heads", heads)
    ungrouped = 1 if config.multi_query else heads
    rotary, context = whole_rotary(head_dim, rope_parameters(config))
    attend = attention(
        heads, head_dim, bias=config.bias, kv_heads=groups if config.new_decoder_architecture else ungrouped
    )
    if config.alibi:
        attend = changed(attend, alibi_slopes=alibi_slopes(heads), bfloat16_alibi=True)
    else:
        attend = changed(attend, rotary=rotary)
    feed = mlp(config.size("ffn_hidden_size", 4 * hidden), config.activation("activation"), bias=config.bias)
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.max_position_embeddings if config.alibi else context,
        hidden=hidden,
        layers=[_layer(config, attend, feed)] * config.size("num_hidden_layers"),
        norm_epsilon=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
    )


FAMILY = Family(
    model_type="falcon",
    spec=_spec,
    prefix="transformer.",
    modules={
        "tokens": "word_embeddings",
        "attention_norm": ("h.{}.input_layernorm", "h.{}.ln_attn"),
        **fused("h.{}.self_attention.query_key_value", QKV, Fusion.BY_KEY_HEAD),
        "attention_out": "h.{}.self_attention.dense",
        "mlp_norm": ("h.{}.post_attention_layernorm", "h.{}.ln_mlp"),
        "up": "h.{}.mlp.dense_h_to_4h",
        "down": "h.{}.mlp.dense_4h_to_h",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    irrelevant=frozenset({"num_key_value_heads"}),  # It follows from the others.
)
