"""Leaves a rank with its share of the weights, on its device."""

import hashlib
import re
from collections import defaultdict

import torch

from shardwise.compat.live import give_back_memory
from shardwise.compat.split.layout import Layout, owner_of


def fingerprint(model: torch.nn.Module, layout: Layout) -> bytes:
    """Of where the cuts fall, and of a few values of each weight that is cut."""
    digest = hashlib.sha256(repr(layout).encode())
    for path in layout.parameters(model):
        weight = model.get_parameter(path).detach()
        digest.update(weight[len(weight) // 2].flatten()[:16].float().cpu().numpy().tobytes())
    return digest.digest()


def type_for(model: torch.nn.Module, path: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """As from_pretrained does, this spares rotary angles, and modules that would overflow in float16."""
    if dtype is None or not tensor.is_floating_point() or path.endswith("inv_freq"):
        return tensor.dtype
    spared = list(getattr(model, "_keep_in_fp32_modules_strict", None) or [])
    if dtype == torch.float16:
        spared += getattr(model, "_keep_in_fp32_modules", None) or []
    return torch.float32 if any(f".{name}." in f".{path}." for name in spared) else dtype


def keep_share(
    model: torch.nn.Module, layout: Layout, rank: int, device: torch.device, dtype: torch.dtype | None
) -> None:
    """Each original is freed before the next is read, and only the share goes to the device."""
    if all(parameter.dtype == dtype for parameter in model.parameters() if parameter.is_floating_point()):
        dtype = None  # A needless cast would round the buffers that were kept in float32.
    cuts, users = layout.parameters(model), defaultdict(list)  # A tied parameter stays tied.
    for path, cut in cuts.items():
        users[id(model.get_parameter(path)), repr(cut)].append(path)
    for first, *others in users.values():
        part = cuts[first].part(model.get_parameter(first), rank)
        part = part.to(device, type_for(model, first, part, dtype)).contiguous()
        share = torch.nn.Parameter(part, requires_grad=model.get_parameter(first).requires_grad)
        for path in (first, *others):
            setattr(*owner_of(model, path), share)
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        tensor.data = tensor.data.to(device, type_for(model, path, tensor, dtype))
    give_back_memory()


def whole_matrices(model: torch.nn.Module, layout: Layout) -> list[str]:
    """The names of those that every rank keeps, with a star for the layers' numbers."""
    divided = (path for path, cut in layout.parameters(model).items() if cut.spans[0] != cut.spans[-1])
    cut = {model.get_parameter(path) for path in divided}
    whole = (path for path, parameter in model.named_parameters() if parameter.ndim > 1 and parameter not in cut)
    return list(dict.fromkeys(re.sub(r"\b\d+\b", "*", path.removesuffix(".weight")) for path in whole))
