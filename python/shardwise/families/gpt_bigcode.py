"""GPT-BigCode and StarCoder: GPT-2 whose queries may share one key/value head."""

from shardwise._core import ModelSpec
from shardwise.families import gpt2
from shardwise.families.blocks import attention, head_size, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import QKV, Family, Fusion, fused


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("n_embd"), config.size("n_head")
    scale = head_size(hidden, heads) ** -0.5 if config.scale_attn_weights else 1.0
    attend = attention(heads, hidden // heads, bias=True, scale=scale, kv_heads=1 if config.multi_query else heads)
    feed = mlp(config.size("n_inner", 4 * hidden), config.activation("activation_function"), bias=True)
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.size("n_positions"),
        hidden=hidden,
        layers=[[attend, feed]] * config.size("n_layer"),
        norm_epsilon=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        learned_positions=True,
    )


FAMILY = Family(
    model_type="gpt_bigcode",
    spec=_spec,
    prefix="transformer.",
    modules={
        **gpt2.FAMILY.modules,
        **fused("h.{}.attn.c_attn", QKV, Fusion.BY_KEY_HEAD),
        "attention_out": "h.{}.attn.c_proj",
        "up": "h.{}.mlp.c_fc",
        "down": "h.{}.mlp.c_proj",
    },
    # Our scores are always float32, and the key/value heads follow from multi_query.
    irrelevant=frozenset({"attention_softmax_in_fp32", "scale_attention_softmax_in_fp32", "num_key_value_heads"}),
)
