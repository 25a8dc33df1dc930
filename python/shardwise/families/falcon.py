"""Falcon: one, some or all key/value heads, blocks that may be parallel, and rotary or ALiBi."""

from shardwise._core import BlockLayout, ModelSpec
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Fusion, Module, head_size, make_spec, uniform_layers
from shardwise.families.positions import alibi_slopes, rope_parameters, whole_rotary


def _block(config: ConfigReader) -> BlockLayout:
    is_new = config.new_decoder_architecture
    norms = config.get("num_ln_in_parallel_attn", 2 if is_new else 1)
    if not config.parallel_attn:
        if is_new:
            raise config.refusal("parallel_attn", False, "the new decoder architecture is parallel")
        return BlockLayout.SEQUENTIAL
    if norms not in ((1, 2) if is_new else (1,)):
        raise config.refusal("num_ln_in_parallel_attn", norms, "use 1, or 2 with the new decoder architecture")
    return BlockLayout.PARALLEL if norms == 2 else BlockLayout.PARALLEL_SHARED_NORM


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim, groups = head_size(hidden, heads), config.size("num_kv_heads", heads)
    ungrouped = 1 if config.multi_query else heads
    positions = whole_rotary(head_dim, rope_parameters(config))
    if config.alibi:
        positions = {
            "context": config.max_position_embeddings,
            "alibi_slopes": alibi_slopes(heads),
            "bfloat16_alibi": True,
        }
    return make_spec(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=groups if config.new_decoder_architecture else ungrouped,
        mlp=config.size("ffn_hidden_size", 4 * hidden),
        layers=uniform_layers(config.size("num_hidden_layers"), head_dim),
        block=_block(config),
        activation=config.activation("activation"),
        norm_epsilon=config.layer_norm_epsilon,
        qkv_bias=config.bias,
        attention_out_bias=config.bias,
        mlp_bias=config.bias,
        tied_head=config.tie_word_embeddings,
        **positions,
    )


FAMILY = Family(
    model_type="falcon",
    spec=_spec,
    prefix="transformer.",
    modules={
        "tokens": "word_embeddings",
        "attention_norm": ("h.{}.input_layernorm", "h.{}.ln_attn"),
        "qkv": Module("h.{}.self_attention.query_key_value", fusion=Fusion.BY_HEAD),
        "attention_out": "h.{}.self_attention.dense",
        "mlp_norm": ("h.{}.post_attention_layernorm", "h.{}.ln_mlp"),
        "up": "h.{}.mlp.dense_h_to_4h",
        "down": "h.{}.mlp.dense_4h_to_h",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    irrelevant=frozenset({"num_key_value_heads"}),  # It follows from the others.
)
