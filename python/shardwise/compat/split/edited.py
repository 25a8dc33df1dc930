"""A layout for a model whose code differs from transformers' in ways that are not known.

Each matrix is cut alone and gives whole results, so no code around it, and no hook, can tell.
"""

import contextlib
from collections import Counter
from typing import Any

import torch

from shardwise.compat.equivalence.code import is_stock
from shardwise.compat.split.layout import Cut, Layout, Side, even_spans, is_in_a_layer, is_plain_linear
from shardwise.compat.split.rehearsal import rehearsing, sample_inputs

_THINNEST = 16  # A thinner matrix, such as a router or half of a LoRA, is not worth an exchange.
_HARMLESS = (torch.Tensor.dtype.__get__, torch.Tensor.device.__get__)


class _Uses(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Counts the operations on each parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[int] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _HARMLESS:
            given = torch.utils._pytree.tree_leaves((args, kwargs))
            self.counts.update(id(value) for value in given if isinstance(value, torch.nn.Parameter))
        return function(*args, **kwargs or {})


def edited_layout(model: torch.nn.Module, ranks: int) -> Layout:
    """It cuts the linear layers whose weights, in a trial run, nothing but the layer itself touches."""
    if not (is_stock(torch.nn.Linear.forward) and is_stock(torch.nn.functional.linear)):
        return Layout()
    linears = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if is_in_a_layer(path)
        and is_plain_linear(module)
        and len(module.weight) >= ranks
        and min(module.weight.shape) * _THINNEST >= max(module.weight.shape)
    }
    calls: Counter[torch.nn.Module] = Counter()  # A module with two names counts double, and so stays whole.
    with rehearsing(model), contextlib.ExitStack() as undo:
        for module in linears.values():
            undo.enter_context(module.register_forward_hook(lambda module, *_: calls.update([module])))
        try:
            inputs = sample_inputs(model)
            with _Uses() as uses:
                model(**inputs)
        except Exception:  # The caller's code may need other inputs.
            return Layout()
    return Layout(
        {
            path: Cut(Side.OUTPUTS, even_spans(len(module.weight), ranks, "rows"), is_alone=True)
            for path, module in linears.items()
            if calls[module] and all(uses.counts[id(own)] == calls[module] for own in module.parameters())
        }
    )
