"""What families with experts have in common."""

from typing import Any

from shardwise._core import MlpSpec, MoeSpec
from shardwise.families.blocks import Block, changed, moe, sigmoid_router
from shardwise.families.config import ConfigReader
from shardwise.families.family import GATE_UP, Fusion, Module, Modules

# They serve training. The last two are one field, which a family reads by one of the names.
IRRELEVANT = frozenset(
    {"output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "num_experts", "num_local_experts"}
)
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def stacked_modules(path: str, fusion: Fusion = Fusion.STACKED, **fields: Any) -> dict[str, Module]:
    """One tensor for all experts' gates and up projections, and one for their down projections."""
    gate_up = Module(f"{path}.gate_up_proj", parts=GATE_UP, fusion=fusion, all_experts=True, **fields)
    down = Module(f"{path}.down_proj", all_experts=True, **fields)
    return {"experts.gate": gate_up, "experts.up": gate_up, "experts.down": down}


def stacked_or_apart(path: str, **fields: Any) -> Modules:
    """Quantisers give each expert a module of its own, even where the publisher stacks them."""
    stacked = stacked_modules(path, **fields)
    return {role: (stacked[role], f"{path}.{{}}.{name}") for role, name in zip(stacked, _PROJECTIONS, strict=True)}


def modules(block: str = "mlp", names: tuple[str, ...] = _PROJECTIONS, live: str = "") -> Modules:
    """Most files have a module for each expert. Some are stacked, as a live model is since transformers 5."""
    stacked = stacked_modules(f"layers.{{}}.{live or block}.experts")
    own = {
        role: (f"layers.{{}}.{block}.experts.{{}}.{name}", stacked[role])
        for role, name in zip(stacked, names, strict=True)
    }
    return {"router": f"layers.{{}}.{block}.gate", **own}


def shared_modules(path: str) -> dict[str, str]:
    return {f"shared_{role}": f"layers.{{}}.{path}.{role}_proj" for role in ("gate", "up", "down")}


def at_steps(config: ConfigReader, dense: MlpSpec, **fields: Any) -> list[Block]:
    """Each layer's MLP in Qwen's style: experts at every so many layers, but for those that are listed."""
    step, never, count = (
        config.size("decoder_sparse_step"),
        config.get("mlp_only_layers", []),
        config.count("num_experts"),
    )
    expert = changed(dense, width=config.size("moe_intermediate_size"))
    sparse = moe(expert, experts=count, top_k=config.size("num_experts_per_tok"), **fields)
    layers = range(config.size("num_hidden_layers"))
    return [sparse if count and (index + 1) % step == 0 and index not in never else dense for index in layers]


def in_groups(config: ConfigReader, dense: MlpSpec, count: str = "n_routed_experts", **fields: Any) -> MoeSpec:
    """Experts in DeepSeek's style: sigmoid scores, chosen with a bias from the best groups."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    router = sigmoid_router(
        choice_bias=True,
        groups=config.size("n_group", 1),
        top_groups=config.size("topk_group", 1),
        epsilon=1e-20,
        scale=config.positive("routed_scaling_factor", 1),
    )
    return moe(
        changed(dense, width=config.size("moe_intermediate_size")),
        experts=config.size(count),
        top_k=config.size("num_experts_per_tok"),
        normalizes=bool(config.norm_topk_prob),
        router=router,
        **fields,
    )
