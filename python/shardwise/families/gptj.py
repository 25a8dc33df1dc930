"""GPT-J: parallel blocks behind one norm, and interleaved rotary pairs."""

from shardwise._core import ModelSpec, RotaryLayout
from shardwise.families.blocks import attention, changed, head_size, make_spec, mlp, parallel
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family
from shardwise.families.positions import rotary


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("n_embd"), config.size("n_head")
    parameters = {"rope_theta": 1e4, "max_position_embeddings": config.size("n_positions")}
    pairs, context = rotary(config.size("rotary_dim", hidden), parameters)
    attend = attention(heads, head_size(hidden, heads), rotary=changed(pairs, layout=RotaryLayout.INTERLEAVED))
    feed = mlp(config.size("n_inner", 4 * hidden), config.activation("activation_function"), bias=True)
    return make_spec(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        layers=[[parallel(attend, feed, shares_norm=True)]] * config.size("n_layer"),
        norm_epsilon=config.layer_norm_epsilon,
        head_bias=True,
        tied_head=config.tie_word_embeddings,
        context=context,
    )


FAMILY = Family(
    model_type="gptj",
    spec=_spec,
    prefix="transformer.",
    modules={
        "tokens": "wte",
        "attention_norm": "h.{}.ln_1",
        "query": "h.{}.attn.q_proj",
        "key": "h.{}.attn.k_proj",
        "value": "h.{}.attn.v_proj",
        "attention_out": "h.{}.attn.out_proj",
        "up": "h.{}.mlp.fc_in",
        "down": "h.{}.mlp.fc_out",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
)
