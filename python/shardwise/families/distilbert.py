"""DistilBERT: BERT under other names, without token types."""

from shardwise._core import ModelSpec
from shardwise.families import bert
from shardwise.families.blocks import attention, head_size, make_spec, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    hidden, heads = config.size("dim"), config.size("n_heads")
    attend = attention(heads, head_size(hidden, heads), bias=True)
    feed = mlp(config.size("hidden_dim"), config.activation("activation"), bias=True)
    return make_spec(
        vocabulary=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        hidden=hidden,
        layers=[[attend, feed]] * config.size("n_layers"),
        norm_epsilon=1e-12,
        **bert.ENCODER,
    )


FAMILY = Family(
    model_type="distilbert",
    spec=_spec,
    prefix="distilbert.",
    modules={
        "tokens": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
        "query": "transformer.layer.{}.attention.q_lin",
        "key": "transformer.layer.{}.attention.k_lin",
        "value": "transformer.layer.{}.attention.v_lin",
        "attention_out": "transformer.layer.{}.attention.out_lin",
        "attention_norm": "transformer.layer.{}.sa_layer_norm",
        "up": "transformer.layer.{}.ffn.lin1",
        "down": "transformer.layer.{}.ffn.lin2",
        "mlp_norm": "transformer.layer.{}.output_layer_norm",
    },
    # Sinusoidal positions are stored like learned ones.
    irrelevant=frozenset(
        {"dropout", "qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds", "tie_word_embeddings"}
    ),
    classifier=(("pre_classifier", "ReLU"), ("classifier", "Identity")),
)
