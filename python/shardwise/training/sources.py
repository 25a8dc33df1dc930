"""Reads the argument of `update_weights` as tensors under the checkpoint's names."""

import os
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardwise._util.arguments import wrong_type
from shardwise.errors import ArgumentError, InputError, UnsupportedError
from shardwise.families.family import Family

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # What torch.compile and activation checkpointing add to names.
_WANTED = "a transformers model, a mapping of names to tensors, or (name, tensor) pairs"


def is_model(source: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module)


def named_tensors(source: Any, family: Family) -> dict[str, Any]:
    if is_model(source):
        source = _tensors_of(source, family)
    elif isinstance(source, str | bytes | os.PathLike) or hasattr(source, "shape") or not isinstance(source, Iterable):
        raise wrong_type("source", source, _WANTED)
    tensors: dict[str, Any] = {}
    for pair in source.items() if isinstance(source, Mapping) else source:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ArgumentError(f"source holds {reprlib.repr(pair)}, which is no name with a tensor; give {_WANTED}")
        name = _unwrapped(pair[0])
        if name in tensors:
            raise InputError(f"{name} is in the update twice; give each tensor once")
        tensors[name] = pair[1]
    if not tensors:
        raise InputError(
            "the update has no tensors; give at least one, and note that an iterator can be read only once"
        )
    return tensors


def _unwrapped(name: str) -> str:
    """DistributedDataParallel adds "module." in front."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED).removeprefix("module.")


def _tensors_of(model: Any, family: Family) -> Iterator[tuple[str, Any]]:
    """Its parameters, and the buffers that are trained in some other way."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for module in modules.values():
        _refuse_unreadable(module)
    adapted = {name for name, module in modules.items() if hasattr(module, "base_layer")}
    for name in sorted(adapted):
        if not getattr(modules[name], "merged", False):
            raise UnsupportedError(
                f"{name} has a PEFT adapter that is not merged; "
                "call merge_adapter() before update_weights, and unmerge_adapter() after it"
            )
    vectors = family.bare_names()
    buffers = (pair for pair in model.named_buffers(remove_duplicate=False) if pair[0].rpartition(".")[2] in vectors)
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *buffers):
        parts = name.split(".")
        if not any(".".join(parts[:end]) in adapted and parts[end] != "base_layer" for end in range(len(parts))):
            yield _unwrapped(name.replace(".base_layer.", ".")).removeprefix("base_model.model."), tensor


def _refuse_unreadable(module: Any) -> None:
    kind = type(module).__name__
    if kind == "FullyShardedDataParallel":
        raise UnsupportedError("FullyShardedDataParallel holds only shards of the weights; pass its full state_dict")
    if "prompt_encoder" in dict(module.named_children()):
        raise UnsupportedError(f"{kind} learns a prompt, which no weights can hold; train an adapter that merges")
