"""GPT-2."""

from shardwise._core import ModelSpec
from shardwise.families.blocks import attention, head_size, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import QKV, Family, Module, fused


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("n_embd"), config.size("n_head")
    head_dim, by_depth = head_size(hidden, heads), config.scale_attn_by_inverse_layer_idx
    first = head_dim**-0.5 if config.scale_attn_weights else 1.0
    scales = [first / (index + 1) if by_depth else first for index in range(config.size("n_layer"))]
    feed = mlp(config.size("n_inner", 4 * hidden), config.activation("activation_function"), bias=True)
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.size("n_positions"),
        hidden=hidden,
        layers=[[attention(heads, head_dim, bias=True, scale=scale), feed] for scale in scales],
        norm_epsilon=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        learned_positions=True,
    )


FAMILY = Family(
    model_type="gpt2",
    spec=_spec,
    prefix="transformer.",
    modules={
        "tokens": "wte",
        "positions": "wpe",
        "attention_norm": "h.{}.ln_1",
        **fused("h.{}.attn.c_attn", QKV, transposed=True),
        "attention_out": Module("h.{}.attn.c_proj", transposed=True),
        "mlp_norm": "h.{}.ln_2",
        "up": Module("h.{}.mlp.c_fc", transposed=True),
        "down": Module("h.{}.mlp.c_proj", transposed=True),
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    irrelevant=frozenset(
        {
            "reorder_and_upcast_attn",  # Our scores are always float32.
            "summary_activation",
            "summary_first_dropout",
            "summary_proj_to_labels",
            "summary_type",
            "summary_use_proj",
        }
    ),
)
