"""Mixtral: Mistral with experts."""

from shardwise._core import ModelSpec
from shardwise.families import llama, mistral
from shardwise.families.blocks import moe
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Fusion, Module


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    counts = {"experts": config.size("num_local_experts"), "top_k": config.size("num_experts_per_tok")}
    layer = [mistral.windowed_attention(config, rotary=rotary), moe(llama.gated_mlp(config), normalizes=True, **counts)]
    return llama.rms_model(config, context=context, layers=[layer] * config.size("num_hidden_layers"))


def expert_modules(block: str, gate: str, up: str, down: str) -> dict[str, tuple[str | Module, ...]]:
    """Files have a module for each expert. Since transformers 5, a live model has one tensor for all."""
    fused = Module("layers.{}.mlp.experts.gate_up_proj", fusion=Fusion.STACKED, all_experts=True)
    own = f"layers.{{}}.{block}.experts.{{}}."
    return {
        "router": (f"layers.{{}}.{block}.gate", "layers.{}.mlp.gate"),
        "experts.gate": (own + gate, fused),
        "experts.up": (own + up, fused),
        "experts.down": (own + down, Module("layers.{}.mlp.experts.down_proj", all_experts=True)),
    }


FAMILY = Family(
    model_type="mixtral",
    spec=_spec,
    prefix="model.",
    modules={**llama.MODULES, **expert_modules("block_sparse_moe", "w1", "w3", "w2")},
    irrelevant=frozenset({"output_router_logits", "router_aux_loss_coef", "router_jitter_noise"}),
)
