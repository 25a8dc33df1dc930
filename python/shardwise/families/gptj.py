"""GPT-J: parallel blocks behind one norm, and interleaved rotary pairs."""

from shardwise._core import BlockLayout, ModelSpec, RotaryLayout
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, head_size, make_spec, uniform_layers
from shardwise.families.positions import rotary


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("n_embd"), config.size("n_head")
    return make_spec(
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        heads=heads,
        mlp=config.size("n_inner", 4 * hidden),
        layers=uniform_layers(config.size("n_layer"), head_size(hidden, heads)),
        block=BlockLayout.PARALLEL_SHARED_NORM,
        activation=config.activation("activation_function"),
        norm_epsilon=config.layer_norm_epsilon,
        mlp_bias=True,
        head_bias=True,
        tied_head=config.tie_word_embeddings,
        rotary_layout=RotaryLayout.INTERLEAVED,
        **rotary(
            config.size("rotary_dim", hidden),
            {"rope_theta": 1e4, "max_position_embeddings": config.size("n_positions")},
        ),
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
