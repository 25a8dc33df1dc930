"""Compares a live model, module by module and attribute by attribute, with one that transformers has just built."""

import functools
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from shardwise.compat.anatomy import Anatomy
from shardwise.compat.equivalence.code import is_same_method, is_transformers_hook, names_in_own_code

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_WEIGHT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_RANDOM = re.compile("drop|jitter")
_BOOKKEEPING = re.compile(
    "_is_hf_|gradient_checkpointing|attn_implementation|^(rope_deltas|vocab_size|(in|out)_features)$"
)
_ABSENT = object()


def is_idle(module: torch.nn.Module, name: str) -> bool:
    """Whether this attribute is known to leave the results of a model in eval mode alone."""
    if name == "padding_idx":  # It follows config.pad_token_id, which scripts often set late.
        return isinstance(module, torch.nn.Embedding | transformers.PreTrainedModel)
    if isinstance(module, torch.nn.Dropout) and name in ("p", "inplace"):
        return True
    if isinstance(rope := vars(module).get("rope_type"), str):  # These types overwrite their buffer as they run.
        has_grown = rope == "dynamic" and module.max_seq_len_cached > module.original_max_seq_len
        if name in ("max_seq_len_cached", "long_inv_freq") or (name == "original_max_seq_len" and rope != "dynamic"):
            return True
        if name == "inv_freq":
            return bool(has_grown or rope == "longrope")
    return bool(_BOOKKEEPING.search(name) or (_RANDOM.search(name) and isinstance(vars(module).get(name), int | float)))


def can_matter(module: torch.nn.Module, name: str, read: set[str]) -> bool:
    """For a module as transformers builds it. Only a whole model has much that `forward` has no use for."""
    is_stock_attribute = name in vars(module) and not isinstance(module, transformers.PreTrainedModel)
    return (name in read or is_stock_attribute) and not is_idle(module, name)


def drops_out(module: torch.nn.Module) -> bool:
    if not module.training:
        return False
    if isinstance(module, torch.nn.Dropout):
        return bool(module.p > 0)
    return any(isinstance(value, float) and value > 0 and _RANDOM.search(name) for name, value in vars(module).items())


def has_global_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def own_hooks(module: torch.nn.Module) -> list[Any]:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [hook for hook in hooks if not is_transformers_hook(hook)]


def same_constants(live: torch.Tensor, stock: torch.Tensor) -> bool:
    """A cast to 16 bits rounds buffers, and another device computes them a little differently."""
    if type(live) is not torch.Tensor or live.shape != stock.shape:
        return False
    if live.is_meta:
        return True
    live = live.detach().cpu()
    if not (stock.is_floating_point() and live.is_floating_point()):
        return np.array_equal(live.float() if live.is_floating_point() else live, stock)
    slack = 1e-3 * (live.ndim > 1)  # A table of sines has the errors of its largest angles.
    rounding = max(torch.finfo(live.dtype).eps, 2e-6)
    return bool(torch.allclose(live.float(), stock.to(live.dtype).float(), rtol=rounding, atol=slack))


def _same(live: Any, stock: Any) -> bool:
    if isinstance(stock, torch.nn.Parameter):
        return type(live) is torch.nn.Parameter and live.shape == stock.shape and live.dtype in _WEIGHT_TYPES
    if isinstance(stock, torch.Tensor) or isinstance(live, torch.Tensor):
        return isinstance(stock, torch.Tensor) and same_constants(live, stock)
    if isinstance(stock, Mapping):
        return isinstance(live, Mapping) and _same(list(live.items()), list(stock.items()))
    if isinstance(stock, list | tuple):
        return isinstance(live, list | tuple) and len(live) == len(stock) and all(map(_same, live, stock))
    if isinstance(stock, functools.partial):
        return type(live) is type(stock) and _same(*([f.func, f.args, f.keywords] for f in (live, stock)))
    if isinstance(stock, torch.nn.Module):
        return type(live) is type(stock)
    if hasattr(stock, "__code__"):  # Each instance has its own bound methods and closures.
        return getattr(live, "__code__", None) is stock.__code__
    return (live == stock) is True or live is stock or (isinstance(live, float) and float(live) == stock)


def _is_only_placed(module: torch.nn.Module) -> bool:
    """Whether its `forward` is that of its class, behind the hook with which accelerate carries out a device_map."""
    hook, inner = vars(module).get("_hf_hook"), vars(module).get("_old_forward")
    outer = getattr(getattr(vars(module).get("forward"), "func", None), "__globals__", {})
    return (
        all(type(part).__qualname__ == "AlignDevicesHook" for part in getattr(hook, "hooks", [hook]))
        and outer.get("__name__") == "accelerate.hooks"
        and getattr(inner, "__func__", None) is type(module).forward
    )


def is_own_method(module: torch.nn.Module, name: str) -> bool:
    """Undoing a patch, as transformers 4 does after each pass, leaves the class's method on the instance."""
    value = vars(module).get(name)
    return isinstance(value, types.MethodType) and value == types.MethodType(getattr(type(module), name, id), module)


def _values(module: torch.nn.Module) -> dict[str, Any]:
    names = (name for name in vars(module) if name not in _MODULE_FIELDS and not is_own_method(module, name))
    return {name: vars(module)[name] for name in names} | dict(module._buffers) | dict(module._parameters)


class Comparison:
    """`read` has the names that the stock code uses. Each method yields differences, in words."""

    def __init__(self, anatomy: Anatomy, stock: torch.nn.Module, read: set[str]) -> None:
        self._anatomy, self._stock, self._read = anatomy, stock, read

    def differences(self) -> Iterator[str]:
        path = next(name for name, module in self._anatomy.model.named_modules() if module is self._anatomy.entry)
        return self._module(path, self._anatomy.entry, self._stock)

    def _class(self, path: str, live: torch.nn.Module, stock: torch.nn.Module) -> Iterator[str]:
        if not isinstance(live, type(stock)):
            yield f"{path} is a {type(live).__module__}.{type(live).__name__}, not a stock {type(stock).__name__}"
        for base in type(live).__mro__:
            for name in () if base in type(stock).__mro__ else vars(base):
                still_runs = name in ("forward", "__call__") and live is self._anatomy.entry
                is_inherited = is_same_method(vars(base)[name], getattr(type(stock), name, None))
                if (name in self._read or name in vars(stock)) and not (still_runs or is_inherited):
                    yield f"{path} is a {base.__name__}, which has its own {name}"

    def _attributes(self, path: str, live: torch.nn.Module, stock: torch.nn.Module) -> Iterator[str]:
        ours, theirs = _values(live), _values(stock)
        skipped = {"config", "pooler", *(("forward", "to") if _is_only_placed(live) else ())}
        if theirs.get("config") is self._stock.config and vars(live.config) != vars(self._anatomy.model.config):
            yield f"{path} has a config of its own"
        for name in sorted((ours.keys() | theirs.keys()) - skipped):
            mine, usual = ours.get(name, _ABSENT), theirs.get(name, _ABSENT)
            is_added_weight = isinstance(mine, torch.nn.Parameter) and not self._anatomy.keeps_additions(live)
            counts = is_added_weight or isinstance(usual, torch.Tensor) or can_matter(stock, name, self._read)
            if name in stock._buffers and name in self._anatomy.bare_names:  # A weight, with values of its own.
                mine, usual = ((getattr(each, "shape", None), type(each)) for each in (mine, usual))
            if counts and not is_idle(live, name) and not _same(mine, usual):
                yield f"{path}.{name} was {'changed' if name in theirs or hasattr(stock, name) else 'added'}"

    def _module(self, path: str, live: torch.nn.Module, stock: torch.nn.Module) -> Iterator[str]:
        name = path or "model"
        yield from self._class(name, live, stock)
        if live is not self._anatomy.entry and own_hooks(live):
            yield f"{name} has a forward hook"
        yield from self._attributes(name, live, stock)
        ours, theirs = (
            {key: child for key, child in module._modules.items() if child is not None and key != "pooler"}
            for module in (live, stock)
        )
        added = set() if self._anatomy.keeps_additions(live) else ours.keys() - theirs.keys()
        for key in sorted(added | (theirs.keys() - ours.keys())):
            yield f"{name}.{key} was added or removed"
        for key in theirs:
            if key in ours:
                yield from self._module(f"{path}.{key}".lstrip("."), ours[key], theirs[key])

    def reaching_inside(self) -> Iterator[str]:
        """The caller's code around the engine keeps running, so it must do without what the engine replaces."""
        anatomy = self._anatomy
        inside = set(anatomy.body._modules) - {"pooler"}
        # Naming a stock class, as in LlamaForCausalLM.forward(self), goes past the engine's forward.
        inside |= {base.__name__ for base in type(self._stock).__mro__ if "forward" in vars(base)} - {"Module"}
        if anatomy.is_causal:
            head = anatomy.model.get_output_embeddings()
            inside |= {
                "get_output_embeddings",
                *(key for key, child in anatomy.model.named_children() if child is head),
            }
        for module in anatomy.around(anatomy.entry):
            roots = [getattr(module, name, None) for name in ("forward", "__call__", "generate")]
            roots += [vars(module).get("_old_forward"), getattr(module, "prepare_inputs_for_generation", None)]
            own = set() if module is anatomy.entry else set(module._modules)
            for name in sorted(names_in_own_code(type(module), roots + own_hooks(module)) & (inside - own)):
                yield f"the code of {type(module).__name__} uses {name} by itself"
