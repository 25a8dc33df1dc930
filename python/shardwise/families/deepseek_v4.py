"""DeepSeek-V4: attention to a window and to pooled keys, on residual streams that a doubly stochastic matrix mixes."""

from shardwise._core import (
    CompressedAttentionSpec,
    IndexerSpec,
    KeyPooling,
    ModelSpec,
    MoeSpec,
    RotaryLayout,
    RouterScore,
    StreamMixing,
    StreamsSpec,
)
from shardwise.families import experts, llama
from shardwise.families.blocks import changed, mlp, moe, router
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Modules, bare, either
from shardwise.families.positions import Positions, partial_rotary, rope_parameters

_SCORES = {"sqrtsoftplus": RouterScore.SQRT_SOFTPLUS, "sigmoid": RouterScore.SIGMOID}
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"


def _positions(config: ConfigReader, kind: str) -> Positions:
    parameters = rope_parameters(config, kind)
    if (scaling := parameters["rope_type"]) in ("dynamic", "longrope"):
        raise config.refusal("rope_type", scaling, "pooled keys take no type that changes with the length")
    rotary, context = partial_rotary(config.size("head_dim"), parameters)
    return Positions(changed(rotary, layout=RotaryLayout.INTERLEAVED), context)


def _attentions(config: ConfigReader) -> tuple[dict[str, CompressedAttentionSpec], int]:
    """By kind of layer. Also returns the context."""
    config.require("num_key_value_heads", 1)
    config.require("attention_bias", False)
    local = changed(
        CompressedAttentionSpec(),
        heads=config.size("num_attention_heads"),
        head_dim=config.size("head_dim"),
        query_rank=config.size("q_lora_rank"),
        groups=config.size("o_groups"),
        group_rank=config.size("o_lora_rank"),
        window=config.size("sliding_window"),
        scale=config.size("head_dim") ** -0.5,
        rotary=_positions(config, "main").rotary,
    )
    (rotary, context), ratios = _positions(config, "compress"), config.compress_rates
    pooled = {"ratio": ratios.get(_SPARSE), "pooling": KeyPooling.OVERLAPPING}
    indexer = changed(
        IndexerSpec(),
        top_k=config.size("index_topk"),
        heads=config.size("index_n_heads"),
        head_dim=config.size("index_head_dim"),
        weighs_heads=True,
        rotary_layout=RotaryLayout.INTERLEAVED,
        rotates_last=True,
        **pooled,
    )
    return {
        "sliding_attention": local,
        _SPARSE: changed(local, rotary=rotary, indexer=indexer, **pooled),
        _HEAVY: changed(local, rotary=rotary, ratio=ratios.get(_HEAVY)),
    }, context


def _experts(config: ConfigReader, *, by_token: bool) -> MoeSpec:
    for name, value in {"n_shared_experts": 1, "norm_topk_prob": True, "mlp_bias": False}.items():
        config.require(name, value)
    if (score := config.scoring_func) not in _SCORES:
        raise config.refusal("scoring_func", score, f"the functions are {', '.join(_SCORES)}")
    width, scale = config.size("moe_intermediate_size"), config.positive("routed_scaling_factor", 1)
    return moe(
        mlp(
            width, config.activation("hidden_act"), gated=True, gate_limit=config.positive("swiglu_limit"), up_offset=0
        ),
        experts=config.size("n_routed_experts"),
        top_k=config.size("num_experts_per_tok"),
        normalizes=True,
        shared_width=width,
        router=router(score=_SCORES[score], choice_bias=not by_token, by_token=by_token, epsilon=1e-20, scale=scale),
    )


def _spec(config: ConfigReader) -> ModelSpec:
    mixers, context = _attentions(config)
    feeds = {"moe": _experts(config, by_token=False), "hash_moe": _experts(config, by_token=True)}
    kinds = zip(
        config.of_each_layer("layer_types", mixers), config.of_each_layer("mlp_layer_types", feeds), strict=True
    )
    streams = changed(
        StreamsSpec(),
        count=config.size("hc_mult"),
        mixing=StreamMixing.SINKHORN,
        iterations=config.size("hc_sinkhorn_iters"),
        epsilon=config.number("hc_eps"),
    )
    if streams.count == 1:
        raise config.refusal("hc_mult", 1, "give at least 2")
    layers = [[mixers[mixer], feeds[feed]] for mixer, feed in kinds]
    return llama.rms_model(config, context=context, layers=layers, streams=streams)


def _mixer(role: str, start: str) -> Modules:
    parts = {"mix": "fn", "bias": "base", "scales": "scale"}
    return {f"{role}_streams_{part}": bare(start + name) for part, name in parts.items()}


def _pool(role: str, path: str, key: str, gate: str, positions: str, norm: str) -> Modules:
    return {
        f"{role}_key": path + key,
        f"{role}_gate": path + gate,
        f"{role}_positions": bare(path + positions),
        f"{role}_key_norm": path + norm,
    }


_ATTN, _SELF_ATTN = "layers.{}.attn.", "layers.{}.self_attn."

_IN_FILES: Modules = {
    "tokens": "embed",
    "head": "head",
    "attention_norm": "layers.{}.attn_norm",
    "mlp_norm": "layers.{}.ffn_norm",
    "query_down": _ATTN + "wq_a",
    "query_down_norm": _ATTN + "q_norm",
    "query": _ATTN + "wq_b",
    "key": _ATTN + "wkv",
    "key_norm": (_ATTN + "kv_norm", _ATTN + "norm"),  # The second is as transformers saves it.
    "sinks": bare(_ATTN + "attn_sink"),
    "group_out": _ATTN + "wo_a",
    "attention_out": _ATTN + "wo_b",
    **_pool("pool", _ATTN + "compressor.", "wkv", "wgate", "ape", "norm"),
    **_pool("index", _ATTN + "indexer.compressor.", "wkv", "wgate", "ape", "norm"),
    "index_query": _ATTN + "indexer.wq_b",
    "index_weights": _ATTN + "indexer.weights_proj",
    **experts.modules("ffn", ("w1", "w3", "w2")),
    **{f"shared_{role}": f"layers.{{}}.ffn.shared_experts.w{n}" for n, role in enumerate(("gate", "down", "up"), 1)},
    "choice_bias": bare("layers.{}.ffn.gate.bias"),
    "token_experts": bare("layers.{}.ffn.gate.tid2eid", holds_ids=True),
    **_mixer("attention", "layers.{}.hc_attn_"),
    **_mixer("mlp", "layers.{}.hc_ffn_"),
    **_mixer("final", "hc_head_"),
}
_LIVE: Modules = {
    **{role: llama.MODULES[role] for role in ("tokens", "attention_norm", "mlp_norm", "final_norm", "head")},
    "query_down": _SELF_ATTN + "q_a_proj",
    "query_down_norm": _SELF_ATTN + "q_a_norm",
    "query": _SELF_ATTN + "q_b_proj",
    "key": _SELF_ATTN + "kv_proj",
    "key_norm": _SELF_ATTN + "kv_norm",
    "sinks": bare(_SELF_ATTN + "sinks"),
    "group_out": _SELF_ATTN + "o_a_proj",
    "attention_out": _SELF_ATTN + "o_b_proj",
    **_pool("pool", _SELF_ATTN + "compressor.", "kv_proj", "gate_proj", "position_bias", "kv_norm"),
    **_pool("index", _SELF_ATTN + "compressor.indexer.", "kv_proj", "gate_proj", "position_bias", "kv_norm"),
    "index_query": _SELF_ATTN + "compressor.indexer.q_b_proj",
    "index_weights": _SELF_ATTN + "compressor.indexer.scorer.weights_proj",
    **experts.modules(),
    **experts.shared_modules("mlp.shared_experts"),
    "choice_bias": bare("layers.{}.mlp.gate.e_score_correction_bias"),
    "token_experts": bare("layers.{}.mlp.gate.tid2eid", holds_ids=True),
    **_mixer("attention", "layers.{}.attn_hc."),
    **_mixer("mlp", "layers.{}.ffn_hc."),
    **_mixer("final", "hc_head.hc_"),
}

FAMILY = Family(
    model_type="deepseek_v4",
    spec=_spec,
    prefix="model.",
    modules=either(_IN_FILES, _LIVE),
    # The config turns the first two into its rotary settings.
    irrelevant=experts.IRRELEVANT | {"compress_rope_theta", "qk_rope_head_dim", "num_nextn_predict_layers"},
    positions_skip_padding=True,
    towers=("mtp",),
)
