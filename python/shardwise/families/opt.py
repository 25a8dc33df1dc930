"""OPT: norms before or after each block, and embeddings that may be projected."""

from shardwise._core import ModelSpec, NormPlacement
from shardwise.families.blocks import attention, head_size, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Module


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    norm_first = config.do_layer_norm_before
    attend = attention(heads, head_size(hidden, heads), bias=config.enable_bias)
    feed = mlp(config.size("ffn_dim"), config.activation("activation_function"), bias=config.enable_bias)
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        hidden=hidden,
        embedding=config.size("word_embed_proj_dim", hidden),
        layers=[[attend, feed]] * config.size("num_hidden_layers"),
        norm_placement=NormPlacement.BEFORE if norm_first else NormPlacement.AFTER,
        norm_weight=config.layer_norm_elementwise_affine,
        norm_bias=config.layer_norm_elementwise_affine,
        final_norm=not config.get("_remove_final_layer_norm") and norm_first,
        tied_head=config.tie_word_embeddings,
        learned_positions=True,
    )


FAMILY = Family(
    model_type="opt",
    spec=_spec,
    prefix="model.",
    modules={
        "tokens": "decoder.embed_tokens",
        "positions": Module("decoder.embed_positions", skipped_rows=2),
        "project_in": "decoder.project_in",
        "project_out": "decoder.project_out",
        "attention_norm": "decoder.layers.{}.self_attn_layer_norm",
        "query": "decoder.layers.{}.self_attn.q_proj",
        "key": "decoder.layers.{}.self_attn.k_proj",
        "value": "decoder.layers.{}.self_attn.v_proj",
        "attention_out": "decoder.layers.{}.self_attn.out_proj",
        "mlp_norm": "decoder.layers.{}.final_layer_norm",
        "up": "decoder.layers.{}.fc1",
        "down": "decoder.layers.{}.fc2",
        "final_norm": "decoder.final_layer_norm",
        "head": "lm_head",
    },
    irrelevant=frozenset({"dropout", "init_std", "layerdrop"}),
    positions_skip_padding=True,
)
