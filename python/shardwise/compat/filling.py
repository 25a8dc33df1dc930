"""Fills a PyTorch model from a checkpoint, for the mode in which no engine runs."""

import copy
from typing import Any

import torch

from shardwise import _core
from shardwise.checkpoints.tensors import View
from shardwise.checkpoints.views import Tensors, canonical_views
from shardwise.compat.anatomy import Anatomy, own_tensors
from shardwise.compat.equivalence.stock import build_stock
from shardwise.compat.equivalence.structure import is_idle, same_constants
from shardwise.compat.heads import Head, install_head
from shardwise.compat.live import describe_parameters
from shardwise.errors import ConfigError

_BAND_VALUES = 4 << 20


def _copy(source: _core.TiledTensor, view: View, parameter: torch.Tensor) -> None:
    outputs, inputs = view.size
    band_rows = max(_BAND_VALUES // inputs, 1)
    for index, group in enumerate(parameter.as_strided(view.shape, view.strides, view.first)):
        for first in range(0, len(group), band_rows):
            rows = group[first : first + band_rows]
            band = torch.empty(rows.shape, dtype=torch.float32, device="cpu")
            source.read_rows(outputs, index * len(group) + first, band.numpy())
            rows.copy_(band)


def _restore_constants(model: Any) -> None:
    """Masks and rotary tables are in no checkpoint. A model built with only its parameters on meta has them."""
    missing = [(path, name) for path, m in model.named_modules() for name, t in own_tensors(m) if t.is_meta]
    if not missing:
        return
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda _, __, parameter: parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))
    )
    with hook, torch.device("cpu"), torch.random.fork_rng(devices=[]):
        fresh = type(model)(model.config)
    for path, name in missing:
        setattr(model.get_submodule(path), name, getattr(fresh.get_submodule(path), name))


def refuse_uninitialised_constants(anatomy: Anatomy) -> None:
    """to_empty() leaves them so, and what they then hold cannot be told from an edit."""
    model = anatomy.model
    if anatomy.embedding.weight.is_meta:
        return
    doubtful = {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set and not is_idle(module, name)
    }
    for dtype in dict.fromkeys((torch.float32, model.dtype)):  # Some are computed in the default type.
        if doubtful:
            fresh = build_stock(type(model), copy.deepcopy(model.config), dtype)
            stock = dict(fresh.named_buffers(remove_duplicate=False))
            doubtful = {name: b for name, b in doubtful.items() if name in stock and not same_constants(b, stock[name])}
    if doubtful:
        raise ConfigError(
            f"{next(iter(doubtful))} is in no checkpoint, and is not what the config gives, as after to_empty(); "
            "pass the model while it is on the meta device, or load it with from_pretrained and omit checkpoint="
        )


def filled_names(anatomy: Anatomy) -> set[str]:
    """The parameters that the canonical tensors give values to. An edited model has others too."""
    views = canonical_views(anatomy.family, anatomy.spec, describe_parameters(anatomy))
    names = {view.tensor.name for view in views.values()}
    if anatomy.is_causal and anatomy.spec.tied_head:
        head = anatomy.model.get_output_embeddings()
        names |= {f"{path}.weight" for path, module in anatomy.model.named_modules() if module is head}
    return names


def _held_type(tensor: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
    """As from_pretrained keeps it."""
    if isinstance(tensor, torch.nn.Parameter):
        return dtype
    return torch.promote_types(dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


def fill(
    anatomy: Anatomy, tensors: Tensors, device: torch.device, dtype: torch.dtype, head: Head | None = None
) -> None:
    """The model changes only once everything has been read."""
    views = canonical_views(anatomy.family, anatomy.spec, describe_parameters(anatomy))
    filled: dict[str, torch.Tensor] = {}
    for canonical, view in views.items():
        if view.tensor.name not in filled:
            held = _held_type(anatomy.weight(view.tensor.name), dtype)
            filled[view.tensor.name] = torch.zeros(view.tensor.shape, device=device, dtype=held)
        _copy(tensors[canonical], view, filled[view.tensor.name])

    for name, values in filled.items():
        owner, _, attribute = name.rpartition(".")
        module = anatomy.model.get_submodule(owner)
        setattr(module, attribute, values if attribute in module._buffers else torch.nn.Parameter(values))
    if anatomy.is_causal and anatomy.spec.tied_head:
        anatomy.model.get_output_embeddings().weight = anatomy.embedding.weight
    install_head(anatomy, head or {}, device, dtype)
    _restore_constants(anatomy.model)
