"""Kimi Linear: a delta rule that decays by channel in most layers, and latent attention without positions."""

from shardwise._core import ModelSpec, RotarySpec, ScanRule, ScanSpec
from shardwise.families import deepseek_v3, experts, llama
from shardwise.families.blocks import changed, require_silu
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Module, Modules, bare, either, fused


def _delta_attention(config: ConfigReader) -> ScanSpec:
    require_silu(config, "hidden_act")
    heads, size = config.size("linear_num_heads"), config.size("linear_head_dim")
    return changed(
        ScanSpec(),
        rule=ScanRule.GATED_DELTA,
        heads=heads,
        key_heads=heads,
        key_dim=size,
        value_dim=size,
        taps=config.size("linear_conv_kernel_dim"),
        sigmoid_gate=True,
        gate_rank=size,
    )


def _spec(config: ConfigReader) -> ModelSpec:
    config.require("mla_use_nope", True)
    for name in ("attn_res_block_size", "mla_use_output_gate", "routed_expert_hidden_size"):  # Kimi K3's.
        config.refuse_if_set(name, "load it with transformers and trust_remote_code=True")
    config.require("moe_router_activation_func", "sigmoid")
    if (shared_key := config.size("qk_rope_head_dim")) % 2:
        raise config.refusal("qk_rope_head_dim", shared_key, "give an even number")
    still = changed(RotarySpec(), frequencies=[0.0] * (shared_key // 2))
    mixers = {
        "full_attention": deepseek_v3.latent_attention(config, still),
        "linear_attention": _delta_attention(config),
    }
    kinds = config.of_each_layer("layer_types", mixers)
    feeds = deepseek_v3.feeds(config, deepseek_v3.listed_sparse_layers(config), "num_local_experts")
    layers = [[mixers[kind], feed] for kind, feed in zip(kinds, feeds, strict=True)]
    return llama.rms_model(config, context=config.size("max_position_embeddings"), layers=layers)


_MIXER = "layers.{}.self_attn."
_CONVOLVED = {"conv_query": "q_conv1d", "conv_key": "k_conv1d", "conv_value": "v_conv1d"}


def _forget_gate(path: str) -> Modules:
    return {
        "scan_step_down": path + "f_a_proj",
        "scan_step": path + "f_b_proj",
        "scan_step_bias": bare(path + "dt_bias"),
        "scan_decay": bare(path + "A_log", unit_axes=(0, 1, 3)),
    }


_IN_FILES: Modules = {
    **_forget_gate(_MIXER),
    **{role: Module(_MIXER + name, is_depthwise=True) for role, name in _CONVOLVED.items()},
    **experts.modules("block_sparse_moe", ("w1", "w3", "w2")),
    **experts.shared_modules("block_sparse_moe.shared_experts"),
    **{role: f"layers.{{}}.block_sparse_moe.{role}_proj" for role in ("gate", "up", "down")},
    "choice_bias": bare("layers.{}.block_sparse_moe.gate.e_score_correction_bias"),
}
_LIVE: Modules = {
    **deepseek_v3.MODULES,
    **_forget_gate(_MIXER + "forget_gate."),
    **fused(_MIXER + "conv1d", tuple(_CONVOLVED), is_depthwise=True),
    "scan_query": _MIXER + "q_proj",
    "scan_key": _MIXER + "k_proj",
    "scan_value": _MIXER + "v_proj",
    "scan_strength": _MIXER + "b_proj",
    "scan_gate_down": _MIXER + "g_a_proj",
    "scan_gate": _MIXER + "g_b_proj",
    "scan_norm": _MIXER + "o_norm",
    "scan_out": _MIXER + "o_proj",
}

# Published configs have the other names that transformers maps onto these.
_RENAMED = {"model_max_length", "moe_renormalize", "num_expert_group", "num_experts_per_token", "num_shared_experts"}

FAMILY = Family("kimi_linear", _spec, "model.", either(_IN_FILES, _LIVE), deepseek_v3.FAMILY.irrelevant | _RENAMED)
