"""Qwen4, for text: Qwen3.5 with an indexer in its attention, on several residual streams that gates read and write."""

import dataclasses
from collections.abc import Mapping

from shardwise._core import IndexerSpec, ModelSpec, NgramSpec, StreamMixing, StreamsSpec
from shardwise.families import llama, qwen3_5
from shardwise.families.blocks import Block, changed
from shardwise.families.config import ConfigReader
from shardwise.families.family import Modules, fused


def _indexer(config: ConfigReader) -> IndexerSpec:
    config.require("indexer_kv_heads", 1)
    ratio = config.size("indexer_compress_ratio")
    return changed(
        IndexerSpec(),
        top_k=config.size("indexer_budget") // ratio,
        ratio=ratio,
        heads=config.size("indexer_n_heads"),
        head_dim=config.size("indexer_head_dim"),
        norms_queries=True,
    )


def spec_with(config: ConfigReader, feed: Block, ngrams: Mapping[int, NgramSpec]) -> ModelSpec:
    """`ngrams` are by layer."""
    attend, context = qwen3_5.gated_attention(config)
    mixers = {
        "indexed_attention": changed(attend, indexer=_indexer(config)),
        "linear_attention": changed(
            qwen3_5.delta_net(config), sigmoid_gate=config.get("output_gate_type") == "sigmoid"
        ),
    }
    layers = [
        [*([ngrams[index]] if index in ngrams else []), mixers[kind], feed]
        for index, kind in enumerate(config.of_each_layer("layer_types", mixers))
    ]
    streams = changed(
        StreamsSpec(), count=config.size("hc_count"), mixing=StreamMixing.GATED, gate_rank=config.size("hc_lowrank")
    )
    return llama.rms_model(
        config, context=context, layers=layers, streams=streams, norm_offset=1, input_norms=False, final_norm=False
    )


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, llama.gated_mlp(config), {})


def mixer_modules(role: str, path: str) -> Modules:
    names = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "write": "block_inject_weight",
    }
    return {f"{role}_streams_{part}": f"{path}.{name}" for part, name in names.items()}


MODULES: Modules = {
    **qwen3_5.MODULES,
    **mixer_modules("attention", "layers.{}.attn_hyper_connection"),
    **mixer_modules("mlp", "layers.{}.mlp_hyper_connection"),
    **mixer_modules("final", "hyper_connection_mixer"),
    **fused("layers.{}.self_attn.indexer.index_qk_proj", ("index_query", "index_key")),
    "index_query_norm": "layers.{}.self_attn.indexer.q_layernorm",
    "index_key_norm": "layers.{}.self_attn.indexer.k_layernorm",
}

FAMILY = dataclasses.replace(qwen3_5.FAMILY, model_type="qwen4_text", spec=_spec, modules=MODULES)
