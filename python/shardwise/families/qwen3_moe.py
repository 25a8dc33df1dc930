"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from shardwise._core import LayerSpec, ModelSpec
from shardwise.families import mistral, mixtral, qwen3
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    spec, step, dense = (
        mistral.FAMILY.spec(config),
        config.size("decoder_sparse_step"),
        config.get("mlp_only_layers", []),
    )
    spec.head_norms = True
    spec.qkv_bias = spec.attention_out_bias = config.attention_bias
    sparse = [(index + 1) % step == 0 and index not in dense for index in range(len(spec.layers))]
    spec.layers = [LayerSpec(spec.layers[0].attention_scale, spec.layers[0].window, flag) for flag in sparse]
    spec.experts, spec.top_k_experts = (
        config.size("num_experts") if any(sparse) else 0,
        config.size("num_experts_per_tok"),
    )
    spec.expert_mlp, spec.normalizes_choices = config.size("moe_intermediate_size"), config.norm_topk_prob
    return spec


FAMILY = Family(
    model_type="qwen3_moe",
    spec=_spec,
    prefix="model.",
    modules={**qwen3.FAMILY.modules, **mixtral.expert_modules("mlp", "gate_proj", "up_proj", "down_proj")},
    # The first is another name for num_experts, and the second has been turned into sliding_window.
    irrelevant=mixtral.FAMILY.irrelevant | {"num_local_experts", "use_sliding_window"},
)
