"""A layout from the tensor-parallel plan that a transformers model carries."""

import contextlib
import math
import re
from collections import defaultdict

import torch

from shardwise.compat.split.blocks import BlockError, cut_block, find_blocks
from shardwise.compat.split.layout import Cut, Layout, Side, even_spans, is_plain_linear, scaled

# The styles whose activations stay divided from one linear layer to the next.
_OPENING, _CLOSING = ("colwise", "unit_colwise"), ("rowwise", "unit_rowwise")


def _styles(model: torch.nn.Module) -> dict[str, str]:
    """By module, in the model's order."""
    plan = getattr(model, "_tp_plan", None) or {}
    found = {path: plan.get(path) or plan.get(re.sub(r"\b\d+\b", "*", path)) for path, _ in model.named_modules()}
    return {path: style for path, style in found.items() if isinstance(style, str)}


def _is_plain_embedding(module: torch.nn.Module) -> bool:
    looks_up = type(module).forward is torch.nn.Embedding.forward or "ScaledWordEmbedding" in type(module).__name__
    return isinstance(module, torch.nn.Embedding) and looks_up and "forward" not in vars(module)


def _cut_alone(module: torch.nn.Module, style: str, ranks: int) -> Cut | None:
    if _is_plain_embedding(module) and style.startswith("embedding"):
        side, count = Side.VOCABULARY, module.num_embeddings
    elif is_plain_linear(module) and "colwise" in style:
        side, count = Side.OUTPUTS, module.out_features
    elif is_plain_linear(module) and "rowwise" in style:
        side, count = Side.INPUTS, module.in_features
    else:
        return None
    return Cut(side, even_spans(count, ranks, "rows"), is_alone=True) if count >= ranks else None


def _cut_experts(module: torch.nn.Module, ranks: int) -> Cut | None:
    """For transformers' usual stack: [experts, gate and up, hidden] and [experts, hidden, inner], with no biases."""
    is_usual = (
        [name for name, _ in module.named_parameters()] == ["gate_up_proj", "down_proj"]
        and getattr(module, "is_concatenated", False)
        and not getattr(module, "is_transposed", True)
        and not getattr(module, "has_post_expert_norm", False)
        and "forward" not in vars(module)
    )
    if not is_usual:
        return None
    inner = module.down_proj.shape[2]
    unit = math.gcd(inner, 8)  # Grouped products need rows that are multiples of 16 bytes.
    if inner // unit < ranks:
        return None
    return Cut(Side.EXPERTS, scaled(even_spans(inner // unit, ranks, "columns"), unit), is_alone=True)


def _drop_unequal_ties(model: torch.nn.Module, cuts: dict[str, Cut]) -> None:
    """Cutting a shared matrix for only one of its users would add to the memory."""
    users = defaultdict(list)
    for path, module in model.named_modules():
        if (weight := module._parameters.get("weight")) is not None:
            users[weight].append(path)
    for paths in users.values():
        if len({cuts[path].axis if path in cuts else None for path in paths}) > 1:
            for path in paths:
                cuts.pop(path, None)


def plan_layout(model: torch.nn.Module, ranks: int, *, in_blocks: bool = True) -> Layout:
    """Linear layers that form no block are cut one by one, which costs an exchange each."""
    styles, layout = _styles(model), Layout()
    for path, style in styles.items():
        if cut := _cut_alone(model.get_submodule(path), style, ranks):
            layout.cuts[path] = cut
    _drop_unequal_ties(model, layout.cuts)
    chained = [path for path in layout.cuts if in_blocks and styles[path] in _OPENING + _CLOSING]
    for path, module in model.named_modules():
        if styles and hasattr(module, "gate_up_proj") and (cut := _cut_experts(module, ranks)):
            layout.cuts[path] = cut
    for block in find_blocks([path for path in chained if styles[path] in _CLOSING], chained):
        with contextlib.suppress(BlockError):
            layout.add(cut_block(model, block, ranks))
    return layout
