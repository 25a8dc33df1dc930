"""MPT: ALiBi, no biases, and a limit on queries, keys and values."""

from shardwise._core import Activation, ModelSpec
from shardwise.families.blocks import attention, head_size, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import QKV, Family, fused
from shardwise.families.positions import alibi_slopes


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads, settings = config.size("d_model"), config.size("n_heads"), ConfigReader(config.attn_config)
    value: object
    for name, value in {"no_bias": True, "expansion_ratio": 4, "logit_scale": None}.items():
        config.require(name, value)
    for name, value in {"alibi": True, "qk_ln": False, "prefix_lm": False, "attn_type": "multihead_attention"}.items():
        settings.require(name, value)
    settings.require("alibi_bias_max", 8)
    if not config.norm_type.endswith("layernorm"):
        raise config.refusal("norm_type", config.norm_type, "this family has layer norms")
    settings.refuse_unread(frozenset({"attn_impl", "attn_uses_sequence_id", "softmax_scale", "clip_qkv"}))
    scale = settings.positive("softmax_scale", head_size(hidden, heads) ** -0.5)
    limit = settings.positive("clip_qkv") if settings.clip_qkv else 0
    attend = attention(heads, hidden // heads, scale=scale, qkv_limit=limit, alibi_slopes=alibi_slopes(heads))
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.size("max_seq_len"),
        hidden=hidden,
        layers=[[attend, mlp(4 * hidden, Activation.GELU)]] * config.size("n_layers"),
        norm_epsilon=config.layer_norm_epsilon,
        norm_bias=False,
        tied_head=config.tie_word_embeddings,
    )


FAMILY = Family(
    model_type="mpt",
    spec=_spec,
    prefix="transformer.",
    modules={
        "tokens": "wte",
        "attention_norm": "blocks.{}.norm_1",
        **fused("blocks.{}.attn.Wqkv", QKV),
        "attention_out": "blocks.{}.attn.out_proj",
        "mlp_norm": "blocks.{}.norm_2",
        "up": "blocks.{}.ffn.up_proj",
        "down": "blocks.{}.ffn.down_proj",
        "final_norm": "norm_f",
        "head": "lm_head",
    },
    # ALiBi takes the place of learned positions, and the fraction acts only on gradients.
    irrelevant=frozenset({"emb_pdrop", "embedding_fraction", "init_device", "learned_pos_emb", "verbose"}),
)
