"""LFM2-MoE: LFM2 with experts after some dense layers."""

from shardwise._core import Activation, ModelSpec
from shardwise.families import experts, lfm2
from shardwise.families.blocks import changed, mlp, moe, sigmoid_router
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Modules, bare


def _spec(config: ConfigReader) -> ModelSpec:
    dense, scale = (
        mlp(config.size("intermediate_size"), Activation.SILU, gated=True),
        config.positive("routed_scaling_factor", 1),
    )
    sparse = moe(
        changed(dense, width=config.size("moe_intermediate_size")),
        experts=config.size("num_experts"),
        top_k=config.size("num_experts_per_tok"),
        normalizes=config.norm_topk_prob,
        router=sigmoid_router(choice_bias=config.use_expert_bias, epsilon=1e-6, scale=scale),
    )
    layers = range(config.size("num_hidden_layers"))
    return lfm2.spec_with(config, [dense if index < config.count("num_dense_layers") else sparse for index in layers])


MODULES: Modules = {
    **lfm2.MODULES,
    **experts.modules("feed_forward", ("w1", "w3", "w2")),
    "choice_bias": bare("layers.{}.feed_forward.expert_bias"),
}

FAMILY = Family("lfm2_moe", _spec, "model.", MODULES, experts.IRRELEVANT)
