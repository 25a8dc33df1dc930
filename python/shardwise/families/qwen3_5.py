"""Qwen3.5, for text: Gated DeltaNet in most layers, and attention with a gate in the others."""

from shardwise._core import AttentionSpec, ModelSpec, ScanRule, ScanSpec
from shardwise.families import llama, qwen3
from shardwise.families.blocks import Block, changed, require_silu
from shardwise.families.config import ConfigReader
from shardwise.families.family import WRAPPER_PREFIXES, Family, Fusion, Modules, bare, fused
from shardwise.families.positions import partial_rotary, rope_parameters


def delta_net(config: ConfigReader) -> ScanSpec:
    require_silu(config, "hidden_act")
    return changed(
        ScanSpec(),
        rule=ScanRule.GATED_DELTA,
        heads=config.size("linear_num_value_heads"),
        key_heads=config.size("linear_num_key_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim"),
    )


def gated_attention(config: ConfigReader) -> tuple[AttentionSpec, int]:
    """Also returns the context."""
    config.require("attn_output_gate", True)
    rotary, context = partial_rotary(llama.head_dim(config), rope_parameters(config))
    attend = llama.grouped_attention(config, bias=config.attention_bias, head_norms=True, gated=True, rotary=rotary)
    return attend, context


def spec_with(config: ConfigReader, feeds: list[Block]) -> ModelSpec:
    if config.get("output_gate_type") is not None:
        require_silu(config, "output_gate_type")
    attend, context = gated_attention(config)
    mixers = {"full_attention": attend, "linear_attention": delta_net(config)}
    kinds = config.of_each_layer("layer_types", mixers)
    layers = [[mixers[kind], feed] for kind, feed in zip(kinds, feeds, strict=True)]
    return llama.rms_model(config, context=context, layers=layers, norm_offset=1)


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, [llama.gated_mlp(config)] * config.size("num_hidden_layers"))


MODULES: Modules = {
    **qwen3.FAMILY.modules,
    **fused("layers.{}.self_attn.q_proj", ("query", "attention_gate"), Fusion.BY_HEAD),
    **fused("layers.{}.linear_attn.in_proj_qkv", ("scan_query", "scan_key", "scan_value")),
    **fused("layers.{}.linear_attn.conv1d", ("conv_query", "conv_key", "conv_value"), is_depthwise=True),
    "scan_gate": "layers.{}.linear_attn.in_proj_z",
    "scan_step": "layers.{}.linear_attn.in_proj_a",
    "scan_strength": "layers.{}.linear_attn.in_proj_b",
    "scan_decay": bare("layers.{}.linear_attn.A_log"),
    "scan_step_bias": bare("layers.{}.linear_attn.dt_bias"),
    "scan_norm": "layers.{}.linear_attn.norm",
    "scan_out": "layers.{}.linear_attn.out_proj",
}

FAMILY = Family(
    "qwen3_5_text",
    _spec,
    "model.",
    MODULES,
    has_position_axes=True,
    other_prefixes=WRAPPER_PREFIXES,
    towers=("visual", "mtp"),
)
