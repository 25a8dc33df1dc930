"""Whether the engine may stand in for a live model. Nothing here changes or runs that model."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from shardwise.checkpoints.views import Lookup
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.equivalence.code import StockCode, registered_function
from shardwise.compat.equivalence.stock import build_stock
from shardwise.compat.equivalence.structure import Comparison, drops_out, has_global_hooks
from shardwise.compat.equivalence.trial import Miniature


@dataclass(frozen=True)
class Equivalent:
    anatomy: Anatomy
    code: StockCode
    separates_packed: bool


@dataclass(frozen=True)
class Different:
    reason: str  # A clause that can follow "since".


def _stock_class(anatomy: Anatomy) -> type | None:
    """The class of the config's own family that the entry derives from."""
    package = transformers.CONFIG_MAPPING[anatomy.model.config.model_type].__module__.rpartition(".")[0]
    return next((base for base in type(anatomy.entry).__mro__ if base.__module__.startswith(f"{package}.")), None)


def _placement(anatomy: Anatomy) -> str | None:
    """The engine finds weights by their names."""
    names, prefix = anatomy.parameters(), anatomy.family.prefix
    usual = Lookup(anatomy.family, anatomy.spec, {}).names("tokens.weight")
    is_found = any(anatomy.family.bare_name(name) in usual for name in names)
    return None if is_found else f"the model has no weight named {prefix}{usual[0]}"


def _frequencies(anatomy: Anatomy, stock: torch.nn.Module) -> str | None:
    """A patch may have shaped the stock model's too, and the slowest ones do not show in a short trial."""
    spec, is_in_tower = anatomy.spec, anatomy.family.is_in_tower
    used = {tuple(rotary.frequencies) for rotary in spec.rotaries} - {()}  # Falcon has buffers beside ALiBi.
    tables = {
        name: table for name, table in stock.named_buffers() if name.endswith("inv_freq") and not is_in_tower(name)
    }

    def matches(name: str, ours: tuple[float, ...]) -> bool:
        return len(ours) == len(tables[name]) and np.allclose(tables[name], ours, rtol=1e-5, atol=0)

    # Gemma 3 keeps a table for each of two kinds of layer, even if it has only one kind.
    live = [name for name in tables if "original" not in name]
    has_spare = len(live) == 2 and len({block.window for block in spec.attentions}) == 1
    if has_spare and all(any(matches(name, ours) for name in live) for ours in used):
        return None
    for name in tables if used else ():
        if not any(matches(name, ours) for ours in used):
            return f"{name} is computed in another way than the engine's"
    return None


def _compare(anatomy: Anatomy, kind: type, *, ignores_training: bool) -> Equivalent | Different:
    config = anatomy.model.config
    stock = build_stock(kind, copy.deepcopy(config), torch.float32)
    code = StockCode(list(dict.fromkeys(map(type, stock.modules()))), config)
    comparison = Comparison(anatomy, stock, code.names)
    reason, frequencies = next(comparison.differences(), None), _frequencies(anatomy, stock)
    if reason and (dtype := anatomy.model.dtype) in (torch.float16, torch.bfloat16):
        stock = build_stock(kind, copy.deepcopy(config), dtype)  # Some constants are computed in the default type.
        reason = next(Comparison(anatomy, stock, code.names).differences(), None) and reason
    if not (reason or ignores_training) and any(map(drops_out, anatomy.modules().values())):
        reason = "the model is in training mode, with dropout (call model.eval() first)"
    reason = (
        reason
        or code.first_patch()
        or registered_function(config)
        or frequencies
        or next(comparison.reaching_inside(), None)
        or _placement(anatomy)
    )
    if reason:
        return Different(reason)
    miniature = Miniature(anatomy)
    reason = miniature.difference()
    return Different(reason) if reason else Equivalent(anatomy, code, miniature.separates_packed_sequences())


def examine(model: Any, *, ignores_training: bool = False) -> Equivalent | Different:
    """For a model whose `model_type` is of a known family. Whatever cannot be established counts as a difference."""
    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        return Different(f"{name} wraps the transformers model (merge any adapters, or pass the model inside)")
    if not isinstance(model.config, transformers.CONFIG_MAPPING[model.config.model_type]):
        return Different(f"{type(model.config).__name__} is not transformers' own config class")
    if has_global_hooks():
        return Different("a forward hook is registered for all modules")
    try:
        anatomy = Anatomy(model)
        if (kind := _stock_class(anatomy)) is None:
            return Different(f"{type(anatomy.entry).__name__} is not one of transformers' own classes")
        return _compare(anatomy, kind, ignores_training=ignores_training)
    except Exception as error:  # Patched code can fail in any way, and a config can ask for what the engine lacks.
        return Different(f"it could not be matched with the engine ({str(error).partition(chr(10))[0] or repr(error)})")
