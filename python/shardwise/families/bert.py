"""BERT: an encoder with norms after its blocks, and token types."""

from typing import Any

from shardwise._core import ModelSpec, NormPlacement
from shardwise.families.blocks import attention, head_size, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family

ENCODER: dict[str, Any] = {
    "causal": False,
    "norm_placement": NormPlacement.AFTER,
    "embedding_norm": True,
    "final_norm": False,
    "tied_head": True,  # There is no head to load.
    "learned_positions": True,
}


def _spec(config: ConfigReader) -> ModelSpec:
    config.refuse_if_set("is_decoder", "it runs this family as an encoder")
    config.require("position_embedding_type", "absolute")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    attend = attention(heads, head_size(hidden, heads), bias=True)
    feed = mlp(config.size("intermediate_size"), config.activation("hidden_act"), bias=True)
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        hidden=hidden,
        layers=[[attend, feed]] * config.size("num_hidden_layers"),
        norm_epsilon=config.layer_norm_eps,
        token_types=config.size("type_vocab_size"),
        **ENCODER,
    )


FAMILY = Family(
    model_type="bert",
    spec=_spec,
    prefix="bert.",
    modules={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "query": "encoder.layer.{}.attention.self.query",
        "key": "encoder.layer.{}.attention.self.key",
        "value": "encoder.layer.{}.attention.self.value",
        "attention_out": "encoder.layer.{}.attention.output.dense",
        "attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "up": "encoder.layer.{}.intermediate.dense",
        "down": "encoder.layer.{}.output.dense",
        "mlp_norm": "encoder.layer.{}.output.LayerNorm",
    },
    irrelevant=frozenset({"attention_probs_dropout_prob", "hidden_dropout_prob", "tie_word_embeddings"}),
    classifier=(("pooler.dense", "Tanh"), ("classifier", "Identity")),
)
