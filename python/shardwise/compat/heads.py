"""Loads and saves the weights that stay in PyTorch, such as a classifier and a pooler."""

from collections.abc import Collection, Mapping

import safetensors.torch
import torch

from shardwise.checkpoints.tensors import StoredTensor, View
from shardwise.checkpoints.views import Tensors, canonical_views
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.live import describe_parameters
from shardwise.errors import CheckpointError

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_SAMPLE_VALUES = 4096  # Of each weight.
_QUANTISED_ERROR = 0.15  # Of a sample's largest value. Half a step of int4 is under that.

Head = dict[tuple[str, ...], torch.Tensor]  # By all the names of a tensor.


def own_weights(model: torch.nn.Module, replaced: Collection[str]) -> Head:
    """Those that transformers would save, less the `replaced` ones and the constants that lie beside those."""
    found = dict(model.named_parameters(remove_duplicate=False))
    inside = tuple({name.rpartition(".")[0] + "." for name in replaced})
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            is_saved = buffer.is_floating_point() and name not in module._non_persistent_buffers_set
            if is_saved and not any(prefix.startswith(f"{path}.") for prefix in inside):
                found[f"{path}.{name}".lstrip(".")] = buffer
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in found.items():
        if name not in replaced:
            names.setdefault(tensor, []).append(name)
    return {tuple(aliases): tensor for tensor, aliases in names.items()}


def head_file(head: Head) -> bytes:
    tensors = {names[0]: tensor.detach().to("cpu", copy=True).contiguous() for names, tensor in head.items()}
    return safetensors.torch.save({name: t.float() if t.dtype == torch.float64 else t for name, t in tensors.items()})


def _find(names: tuple[str, ...], prefix: str, stored: Mapping[str, StoredTensor]) -> StoredTensor | None:
    """A checkpoint of a body lacks the prefix that one with a head has."""
    spellings = [*names, *(name.removesuffix(new) + old for name in names for new, old in _OLD_NAMES.items())]
    candidates = (each for name in spellings for each in (name, prefix + name, name.removeprefix(prefix)))
    return next((stored[name] for name in candidates if name in stored), None)


def _values(tensor: StoredTensor) -> torch.Tensor:
    dtype, size = tensor.element_type()
    data = bytearray(tensor.storage.read(tensor.offset, tensor.span * size))
    return (
        torch.frombuffer(data, dtype=getattr(torch, dtype.name)).as_strided(tensor.shape, tensor.strides).contiguous()
    )


def _rows(tensors: Tensors, name: str, size: tuple[int, int], count: int) -> torch.Tensor:
    rows = torch.empty(count, size[1], dtype=torch.float32, device="cpu")
    tensors[name].read_rows(size[0], 0, rows.numpy())
    return rows


def _starts_alike(parameter: torch.Tensor, view: View, tensors: Tensors, name: str) -> bool:
    dense = parameter.detach().contiguous()
    ours = dense.as_strided(view.shape, view.strides, dense.storage_offset() + view.first)
    ours = ours[0, : max(_SAMPLE_VALUES // view.size[1], 1)].cpu()
    theirs, dtype = _rows(tensors, name, view.size, len(ours)), tensors[name].dtype
    if dtype is None:
        return bool((ours - theirs).abs().max() <= _QUANTISED_ERROR * ours.abs().max())
    return bool(torch.equal(ours.to(getattr(torch, dtype.name)), theirs.to(ours.dtype).to(getattr(torch, dtype.name))))


def _has_the_same_body(anatomy: Anatomy, tensors: Tensors) -> bool:
    """Whether the checkpoint was saved from the model's own weights, as far as the first rows of each tell."""
    if anatomy.embedding.weight.is_meta:
        return False
    views = canonical_views(anatomy.family, anatomy.spec, describe_parameters(anatomy)).items()
    return all(_starts_alike(anatomy.weight(view.tensor.name), view, tensors, name) for name, view in views)


def read_head(anatomy: Anatomy, own: Head, tensors: Tensors, stored: Mapping[str, StoredTensor]) -> Head:
    """The checkpoint's values for `own`. One that it lacks may stay only if it belongs with the checkpoint's body."""
    head: Head = {}
    missing = []
    for names, tensor in own.items():
        if found := _find(names, f"{anatomy.model.base_model_prefix}.", stored):
            if tuple(found.shape) != tuple(tensor.shape):
                raise CheckpointError(
                    f"{found} has shape {list(found.shape)} where the model has {list(tensor.shape)}; "
                    "use the config that belongs to these weights"
                )
            head[names] = _values(found)
        elif tensor is anatomy.embedding.weight:
            head[names] = _rows(tensors, "tokens.weight", tuple(tensor.shape), len(tensor))
        else:
            missing.append((names[0], tensor))
    if missing and (any(tensor.is_meta for _, tensor in missing) or not _has_the_same_body(anatomy, tensors)):
        raise CheckpointError(
            f"the checkpoint has no {missing[0][0]}, and the model's own does not belong with its other weights; "
            "give a checkpoint of the whole model, or load the model with from_pretrained and omit checkpoint="
        )
    return head


def install_head(anatomy: Anatomy, head: Head, device: torch.device, dtype: torch.dtype) -> None:
    table = anatomy.embedding.weight
    for names, values in head.items():
        values = values.to(device, dtype)
        is_table = (table.device, table.dtype) == (values.device, dtype) and torch.equal(table, values)
        parameter = table if is_table else torch.nn.Parameter(values)
        for name in names:
            path, _, attribute = name.rpartition(".")
            owner = anatomy.model.get_submodule(path)
            setattr(owner, attribute, parameter if attribute in owner._parameters else values)
