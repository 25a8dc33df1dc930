"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba2, attention without positions, an MLP or experts."""

import math

from shardwise._core import ModelSpec, ScanRule, ScanSpec
from shardwise.families import experts, llama
from shardwise.families.blocks import changed, mlp, require_silu
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Module, Modules, bare, fused

_NO_LIMIT = 1e38  # Configs write infinity as a number beyond float32.


def _mamba(config: ConfigReader) -> ScanSpec:
    require_silu(config, "mamba_hidden_act")
    limits = config.get("time_step_limit", (0, math.inf))
    if len(limits) != 2 or not 0 <= limits[0] <= limits[1] > 0:
        raise config.refusal("time_step_limit", limits, "give the least step, and a positive greatest one")
    return changed(
        ScanSpec(),
        rule=ScanRule.MAMBA2,
        heads=config.size("mamba_num_heads"),
        key_heads=config.size("n_groups"),
        key_dim=config.size("ssm_state_size"),
        value_dim=config.size("mamba_head_dim"),
        taps=config.size("conv_kernel"),
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
        min_step=limits[0],
        max_step=0 if limits[1] > _NO_LIMIT else limits[1],
    )


def _spec(config: ConfigReader) -> ModelSpec:
    config.require("attention_bias", False)
    config.require("sliding_window", None)
    dense = mlp(config.size("intermediate_size"), config.activation("mlp_hidden_act"), bias=config.mlp_bias)
    shared, latent = config.size("moe_shared_expert_intermediate_size"), config.count("moe_latent_size")
    blocks = {
        "linear_attention": _mamba(config),
        "full_attention": llama.grouped_attention(config),
        "mlp": dense,
        "moe": experts.in_groups(config, dense, shared_width=shared, latent=latent),
    }
    kinds = config.of_each_layer("layers_block_type", blocks)
    if "moe" in kinds:
        config.refuse_if_set("mlp_bias", "a shared expert has no biases")
    layers = [[blocks[kind]] for kind in kinds]
    return llama.rms_model(config, "layer_norm_epsilon", context=config.size("max_position_embeddings"), layers=layers)


_MIXER = "layers.{}.mixer."

MODULES: Modules = {
    "tokens": "embeddings",
    **dict.fromkeys(("attention_norm", "mlp_norm"), "layers.{}.norm"),
    "query": _MIXER + "q_proj",
    "key": _MIXER + "k_proj",
    "value": _MIXER + "v_proj",
    "attention_out": _MIXER + "o_proj",
    **fused(_MIXER + "in_proj", ("scan_gate", "scan_value", "scan_key", "scan_query", "scan_step")),
    **fused(_MIXER + "conv1d", ("conv_value", "conv_key", "conv_query"), is_depthwise=True),
    "scan_decay": bare(_MIXER + "A_log"),
    "scan_step_bias": bare(_MIXER + "dt_bias"),
    "scan_skip": bare(_MIXER + "D"),
    "scan_norm": _MIXER + "norm",
    "scan_out": _MIXER + "out_proj",
    "up": _MIXER + "up_proj",
    "down": _MIXER + "down_proj",
    "router": _MIXER + "gate",
    "choice_bias": bare(_MIXER + "gate.e_score_correction_bias"),
    "experts.up": (_MIXER + "experts.{}.up_proj", Module(_MIXER + "experts.up_proj", all_experts=True)),
    "experts.down": (_MIXER + "experts.{}.down_proj", Module(_MIXER + "experts.down_proj", all_experts=True)),
    "experts_in": _MIXER + "fc1_latent_proj",
    "experts_out": _MIXER + "fc2_latent_proj",
    **experts.shared_modules("mixer.shared_experts"),
    "final_norm": "norm_f",
    "head": "lm_head",
}

# They concern initial values, the choice of kernels or further tokens, or no layer reads them.
_IRRELEVANT = """
    chunk_size expand mamba_proj_bias mamba_ssm_cache_dtype moe_shared_expert_overlap mtp_layers_block_type
    n_shared_experts num_logits_to_keep num_nextn_predict_layers rescale_prenorm_residual residual_in_fp32
    time_step_floor time_step_max time_step_min use_mamba_kernels
"""

FAMILY = Family(
    model_type="nemotron_h",
    spec=_spec,
    prefix="model.",
    modules=MODULES,
    irrelevant=experts.IRRELEVANT.union(_IRRELEVANT.split()),
    other_prefixes=("backbone.",),
    towers=("mtp",),
)
