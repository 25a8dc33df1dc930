"""Reads which tokens attend to which, from an attention mask or from packed position ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shardwise.compat.cache import History
from shardwise.errors import InputError, UnsupportedError

Mask = npt.NDArray[np.bool_]
Numbers = npt.NDArray[np.int64]

_HIDES = -8192  # An additive mask hides a key from here down. Older code adds -10,000, which bfloat16 rounds up.


@dataclass(frozen=True)
class Masking:
    """What a call says of its tokens. Columns count the cached tokens, and then the new ones."""

    real: Mask  # [rows, new tokens]: those that attend to themselves. The others are padding.
    visible: Mask | None = None  # [rows, new tokens, columns], from a 4D mask.
    starts: Mask | None = None  # [rows, new tokens]: the first tokens of packed sequences.


def _check_past(mask: Mask | None, histories: list[History]) -> None:
    if any(len(history.tickets) > 1 for history in histories):
        raise UnsupportedError(
            "the cache holds several sequences in a row; give a 4D attention_mask that says which one a token follows"
        )
    if mask is not None and not np.array_equal(mask, [history.branches >= 0 for history in histories]):
        raise InputError(
            "attention_mask masks other tokens than when they were cached; run them again without the cache"
        )


def _read_padding(given: torch.Tensor, histories: list[History], count: int) -> Masking:
    rows, past = len(histories), len(histories[0])
    mask: Mask = np.atleast_2d((given.float() if given.is_floating_point() else given).numpy() != 0)
    if mask.shape != (rows, past + count):
        raise InputError(
            f"attention_mask has shape {list(mask.shape)} for {rows} rows of {past} cached and {count} new "
            f"tokens; give one of shape {[rows, past + count]}"
        )
    if past:
        _check_past(mask[:, :past], histories)
    return Masking(mask[:, past:])


def _read_4d(given: torch.Tensor, rows: int, past: int, count: int) -> Masking:
    columns = past + count
    if given.shape[0] not in (1, rows) or given.shape[2] not in (1, count) or given.shape[3] != columns:
        raise InputError(
            f"attention_mask has shape {list(given.shape)} for {rows} rows of {past} cached and {count} new "
            f"tokens; give one of shape {[rows, 1, count, columns]}"
        )
    seen = given if given.dtype == torch.bool else given == 0
    if given.dtype != torch.bool and (biases := given[~seen & ~(given.double() <= _HIDES)]).numel():
        raise UnsupportedError(
            f"the 4D attention_mask adds {biases[0].item()} to a score, and the engine can only show or hide a key; "
            "give a mask of booleans, or one of 0 and -inf"
        )
    if seen.shape[1] != 1 and not (seen.shape[1] and (seen == seen[:, :1]).all()):
        raise UnsupportedError("the 4D attention_mask differs between heads; give one mask for all of them")
    visible = np.broadcast_to(seen[:, 0].numpy(), (rows, count, columns))
    return Masking(visible.diagonal(past, 1, 2), visible=visible)


def text_positions(positions: Any) -> Any:
    """Some families give a token a position on each axis of an image, as [axes, rows, tokens]. Those of text agree."""
    if not isinstance(positions, torch.Tensor) or positions.ndim != 3:
        return positions
    if (positions != positions[:1]).any():
        raise UnsupportedError("position_ids differs between its axes, as for an image; give [batch, tokens] for text")
    return positions[0]


def read_masking(given: Any, packed_positions: Numbers | None, histories: list[History], count: int) -> Masking:
    """Without a mask, a new sequence starts wherever `packed_positions` does not rise by one."""
    if given is None:
        _check_past(None, histories)
        real = np.ones((len(histories), count), bool)
        if packed_positions is None:
            return Masking(real)
        starts = np.diff(packed_positions, prepend=packed_positions[:, :1] - 1) != 1
        return Masking(real, starts=starts if starts.any() else None)
    if not isinstance(given, torch.Tensor) or given.ndim not in (1, 2, 4):
        kind = f"of shape {list(given.shape)}" if isinstance(given, torch.Tensor) else f"a {type(given).__name__}"
        raise InputError(f"attention_mask is {kind}; give a tensor [batch, tokens] or [batch, 1, new tokens, tokens]")
    if given.ndim == 4:
        return _read_4d(given.detach().cpu(), len(histories), len(histories[0]), count)
    return _read_padding(given.detach().cpu(), histories, count)
