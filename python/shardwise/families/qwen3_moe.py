"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from shardwise._core import ModelSpec
from shardwise.families import llama, mistral, mixtral, qwen3
from shardwise.families.blocks import changed, moe
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    attend = mistral.windowed_attention(config, bias=config.attention_bias, head_norms=True, rotary=rotary)
    dense, step, never = llama.gated_mlp(config), config.size("decoder_sparse_step"), config.get("mlp_only_layers", [])
    is_sparse = [(index + 1) % step == 0 and index not in never for index in range(config.size("num_hidden_layers"))]
    sparse = moe(
        changed(dense, width=config.size("moe_intermediate_size")),
        experts=config.size("num_experts") if any(is_sparse) else 0,
        top_k=config.size("num_experts_per_tok"),
        normalizes=config.norm_topk_prob,
    )
    return llama.rms_model(config, context=context, layers=[[attend, sparse if flag else dense] for flag in is_sparse])


FAMILY = Family(
    model_type="qwen3_moe",
    spec=_spec,
    prefix="model.",
    modules={**qwen3.FAMILY.modules, **mixtral.expert_modules("mlp", "gate_proj", "up_proj", "down_proj")},
    # The first is another name for num_experts, and the second has been turned into sliding_window.
    irrelevant=mixtral.FAMILY.irrelevant | {"num_local_experts", "use_sliding_window"},
)
