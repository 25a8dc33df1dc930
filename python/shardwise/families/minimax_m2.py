"""MiniMax-M2: norms that span all heads, partial rotary, and experts with sigmoid scores."""

from shardwise._core import ModelSpec
from shardwise.families import experts, llama, mixtral, qwen3
from shardwise.families.blocks import moe, sigmoid_router
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Modules, bare
from shardwise.families.positions import partial_rotary, rope_parameters

# Published configs have these, and transformers reads none of them.
_FIXED = {
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "use_qk_norm": True,
    "use_routing_bias": True,
}


def _spec(config: ConfigReader) -> ModelSpec:
    for name, value in _FIXED.items():
        config.require(name, value)
    rotary, context = partial_rotary(llama.head_dim(config), rope_parameters(config))
    attend = llama.grouped_attention(config, head_norms=True, norms_span_heads=True, rotary=rotary)
    sparse = moe(
        llama.gated_mlp(config),
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        normalizes=True,
        router=sigmoid_router(choice_bias=True),
    )
    return llama.rms_model(config, context=context, layers=[[attend, sparse]] * config.size("num_hidden_layers"))


MODULES: Modules = {
    **mixtral.MODULES,
    **qwen3.HEAD_NORMS,
    "choice_bias": tuple(bare(f"layers.{{}}.{block}.e_score_correction_bias") for block in ("block_sparse_moe", "mlp")),
}

FAMILY = Family("minimax_m2", _spec, "model.", MODULES, experts.IRRELEVANT, towers=("mtp",))
