"""The forward methods of modules that hold one rank's share of a weight."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from shardwise.compat.split.group import Group
from shardwise.compat.split.layout import Cut, Side
from shardwise.errors import InputError, UnsupportedError


class _Exchange(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, mine: torch.Tensor, exchange: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return exchange(mine.clone())

    @staticmethod
    def backward(context: Any, *_: Any) -> NoReturn:
        raise UnsupportedError("a split model has no backward pass; train the model first, and split it afterwards")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _between_ranks(exchange: Callable[[torch.Tensor], torch.Tensor], mine: torch.Tensor) -> torch.Tensor:
    return _Exchange.apply(mine, exchange) if mine.requires_grad else exchange(mine)


class _Share:
    """Comes before the module's own class in the order of methods."""

    _group: Group
    _cut: Cut
    weight: torch.Tensor
    bias: torch.Tensor | None


class _OutputsShare(_Share):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        mine = torch.nn.functional.linear(inputs, self.weight, self.bias)
        if not self._cut.is_alone:
            return mine
        widths = [span.stop - span.start for span in self._cut.spans]
        return _between_ranks(functools.partial(self._group.concatenate, widths=widths), mine)


class _InputsShare(_Share):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._cut.is_alone:
            inputs = inputs[..., self._cut.spans[self._group.rank]]
        mine = torch.nn.functional.linear(inputs, self.weight)
        total = _between_ranks(self._group.add_up, mine)
        return (total if self.bias is None else total + self.bias).to(mine.dtype)  # After the sum, so it counts once.


class _VocabularyShare(_Share):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        span, size = self._cut.spans[self._group.rank], self._cut.spans[-1].stop
        if ((ids < 0) | (ids >= size)).any():  # No rank has its row, so it would pass as zeros.
            raise InputError(f"a token id is outside the vocabulary; ids must be from 0 to {size - 1}")
        is_foreign = (ids < span.start) | (ids >= span.stop)
        rows = super().forward((ids - span.start).masked_fill(is_foreign, 0))  # type: ignore[misc]
        return _between_ranks(self._group.add_up, rows.masked_fill(is_foreign[..., None], 0)).to(rows.dtype)


class _ExpertsShare(_Share):
    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        mine = super().forward(*args, **kwargs)  # type: ignore[misc]
        return _between_ranks(self._group.add_up, mine).to(mine.dtype)


_SHARES = {
    Side.OUTPUTS: _OutputsShare,
    Side.INPUTS: _InputsShare,
    Side.VOCABULARY: _VocabularyShare,
    Side.EXPERTS: _ExpertsShare,
}


def mix_in(module: Any, mixin: type) -> None:
    """The module's class keeps its name, by which transformers looks it up."""
    given = type(module)
    module.__class__ = type(given.__name__, (mixin, given), {"__module__": given.__module__})


def become_share(module: Any, cut: Cut, group: Group) -> None:
    """For a module whose weight has been cut. It stays the same object, with its hooks."""
    mix_in(module, _SHARES[cut.side])
    module._cut, module._group = cut, group
    if cut.side is Side.VOCABULARY:
        module.padding_idx = None  # It only matters to gradients, and may lie beyond this rank's rows.
    elif cut.side is not Side.EXPERTS:
        module.out_features, module.in_features = module.weight.shape
