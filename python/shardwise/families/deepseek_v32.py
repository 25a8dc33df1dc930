"""DeepSeek-V3.2: DeepSeek-V3 with an indexer, which chooses the tokens that each one attends to."""

from shardwise._core import IndexerSpec, ModelSpec, RotaryLayout
from shardwise.families import deepseek_v3, llama
from shardwise.families.blocks import changed
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Modules


def spec_with(config: ConfigReader, layout: RotaryLayout, reuses: list[bool]) -> ModelSpec:
    """`layout` is the indexer's. `reuses` says which layers take the choice of the one before."""
    config.require("rope_interleave", True)
    config.require("indexer_rope_interleave", layout == RotaryLayout.INTERLEAVED)
    config.require("mlp_bias", False)
    config.of_each_layer("layer_types", ["indexed_attention"])
    attend, context = deepseek_v3.rotating_attention(config)
    budget = changed(IndexerSpec(), top_k=config.size("index_topk"))
    own = changed(
        budget,
        heads=config.size("index_n_heads"),
        head_dim=config.size("index_head_dim"),
        layer_norm_epsilon=1e-6,
        weighs_heads=True,
        rotary_layout=layout,
    )
    mixers = [changed(attend, indexer=changed(budget, reuses_choice=True) if each else own) for each in reuses]
    feeds = deepseek_v3.feeds(config, deepseek_v3.listed_sparse_layers(config))
    return llama.rms_model(config, context=context, layers=[list(pair) for pair in zip(mixers, feeds, strict=True)])


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, RotaryLayout.HALVES, [False] * config.size("num_hidden_layers"))


MODULES: Modules = {
    **deepseek_v3.MODULES,
    "index_query": "layers.{}.self_attn.indexer.wq_b",
    "index_key": "layers.{}.self_attn.indexer.wk",
    "index_key_norm": "layers.{}.self_attn.indexer.k_norm",
    "index_weights": "layers.{}.self_attn.indexer.weights_proj",
}

# The config turns the count of dense layers into its list.
FAMILY = Family("deepseek_v32", _spec, "model.", MODULES, deepseek_v3.FAMILY.irrelevant | {"first_k_dense_replace"})
