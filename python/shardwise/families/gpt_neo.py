"""GPT-Neo: unscaled scores, and layers that see only a window."""

from shardwise._core import ModelSpec
from shardwise.families.blocks import attention, changed, head_size, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("hidden_size"), config.size("num_heads")
    windows = {"global": 0, "local": config.size("window_size")}
    kinds = config.attention_layers
    if len(kinds) != config.size("num_layers") or not windows.keys() >= set(kinds):
        raise config.refusal("attention_layers", kinds, 'give "global" or "local" for each layer')
    attend = attention(heads, head_size(hidden, heads), scale=1.0, out_bias=True)
    feed = mlp(config.size("intermediate_size", 4 * hidden), config.activation("activation_function"), bias=True)
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        hidden=hidden,
        layers=[[changed(attend, window=windows[kind]), feed] for kind in kinds],
        norm_epsilon=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        learned_positions=True,
    )


FAMILY = Family(
    model_type="gpt_neo",
    spec=_spec,
    prefix="transformer.",
    modules={
        "tokens": "wte",
        "positions": "wpe",
        "attention_norm": "h.{}.ln_1",
        "query": "h.{}.attn.attention.q_proj",
        "key": "h.{}.attn.attention.k_proj",
        "value": "h.{}.attn.attention.v_proj",
        "attention_out": "h.{}.attn.attention.out_proj",
        "mlp_norm": "h.{}.ln_2",
        "up": "h.{}.mlp.c_fc",
        "down": "h.{}.mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    # transformers expands attention_types into attention_layers.
    irrelevant=frozenset({"attention_types", "embed_dropout", "resid_dropout"}),
)
