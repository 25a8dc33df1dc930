"""Qwen2-MoE: Qwen2 with experts, beside a shared one that has a gate of its own."""

from typing import Any

from shardwise._core import ModelSpec
from shardwise.families import experts, llama, qwen2
from shardwise.families.blocks import Block, changed, layer_windows
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def shared_expert(config: ConfigReader) -> dict[str, Any]:
    return {"shared_width": config.size("shared_expert_intermediate_size"), "gates_shared": True}


def feeds(config: ConfigReader) -> list[Block]:
    return experts.at_steps(config, llama.gated_mlp(config), normalizes=config.norm_topk_prob, **shared_expert(config))


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    attend = llama.grouped_attention(config, qkv_bias=config.qkv_bias, rotary=rotary)
    if config.get("layer_types") is None:  # Before transformers 5, whose attention functions disagree on the window.
        config.refuse_if_set("use_sliding_window", "update transformers")
        windows = [0] * config.size("num_hidden_layers")
    else:
        windows = layer_windows(config)
    layers = [[changed(attend, window=window), feed] for window, feed in zip(windows, feeds(config), strict=True)]
    return llama.rms_model(config, context=context, layers=layers)


EXPERTS = {
    **experts.modules(),
    **experts.shared_modules("mlp.shared_expert"),
    "shared_router": "layers.{}.mlp.shared_expert_gate",
}

FAMILY = Family(
    model_type="qwen2_moe",
    spec=_spec,
    prefix="model.",
    modules={**llama.MODULES, **EXPERTS},
    irrelevant=experts.IRRELEVANT | qwen2.FAMILY.irrelevant | {"sliding_window"},
)
