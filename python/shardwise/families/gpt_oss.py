"""gpt-oss: attention with sinks, windows in every other layer, and experts with biases and a clamped gate."""

from shardwise._core import Activation, ModelSpec
from shardwise.families import experts, llama
from shardwise.families.blocks import changed, layer_windows, mlp, moe, router
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Fusion, Modules, bare


def _spec(config: ConfigReader) -> ModelSpec:
    config.require("swiglu_alpha", 1.702)  # That of quick GELU.
    rotary, context = llama.positions(config)
    attend = llama.grouped_attention(config, bias=config.attention_bias, sinks=True, rotary=rotary)
    limit = config.positive("swiglu_limit", 7)
    sparse = moe(
        mlp(config.size("intermediate_size"), Activation.QUICK_GELU, gated=True, gate_limit=limit, bias=True),
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        normalizes=True,
        router=router(bias=True),
    )
    layers = [[changed(attend, window=window), sparse] for window in layer_windows(config)]
    return llama.rms_model(config, context=context, layers=layers)


MODULES: Modules = {
    **llama.MODULES,
    **experts.stacked_modules("layers.{}.mlp.experts", Fusion.ALTERNATING, transposed=True),
    "sinks": bare("layers.{}.self_attn.sinks"),
    "router": "layers.{}.mlp.router",
}

FAMILY = Family("gpt_oss", _spec, "model.", MODULES, experts.IRRELEVANT | {"hidden_act"})  # No layer reads hidden_act.
