"""Cuts a masked row into runs of tokens, each of which the engine takes as one sequence.

In a decoder each token follows one parent, and attends to all that its parent does. So a row is a tree, of which
padding, packed sequences and shared prefixes are special cases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwise import _core
from shardwise.compat.cache import History
from shardwise.compat.masks import Mask, Masking, Numbers
from shardwise.errors import UnsupportedError

# transformers applies these models' windows on top of a 4D mask. In other models such a mask replaces them.
_WINDOWS_BESIDE_MASK = ("gpt_neo",)
_ALIBI_COUNTS_PADDING = ("mpt",)


@dataclass
class Run:
    row: int
    tokens: Numbers  # Among the row's new ones.
    padding: int = 0  # The last so many attend to the others and to the past, and nothing attends to them.
    past_length: int = 0
    follows: int | None = None  # The branch of the row's history that holds the past.
    branch: int | None = None  # The one that holds the run afterwards.
    wave: int = 0  # It needs the keys of runs in earlier waves.


@dataclass
class Layout:
    runs: list[Run] = field(default_factory=list)
    histories: list[History] = field(default_factory=list)  # With the new tokens, whose tickets are still missing.


def _split(items: Numbers, starts: Mask) -> list[Numbers]:
    """`starts` says of each item but the first whether it starts a part."""
    if not starts.any():
        return [items] if items.size else []
    return np.split(items, np.flatnonzero(starts) + 1)


def _unfit_mask(row: int, token: int, advice: str) -> UnsupportedError:
    return UnsupportedError(f"the engine cannot apply the 4D attention_mask to token {token} of row {row}; {advice}")


def encoder_layout(masking: Masking, wanted_padding: Mask) -> Layout:
    if masking.visible is None and masking.starts is None and masking.real.all():
        return Layout([Run(row, np.arange(len(real))) for row, real in enumerate(masking.real)])
    layout = Layout()
    for row, real in enumerate(masking.real):
        groups = [(real, np.ones_like(real))]  # The keys, and the tokens that attend to them.
        if masking.starts is not None:
            sequences = masking.starts[row].cumsum()
            groups = [(own := sequences == number, own) for number in range(sequences[-1] + 1)]
        elif masking.visible is not None:
            packed = np.packbits(masking.visible[row], axis=1)
            _, firsts, kinds = np.unique(packed, axis=0, return_index=True, return_inverse=True)
            groups = [(masking.visible[row, first], kinds.ravel() == kind) for kind, first in enumerate(firsts)]
        for keys, queries in groups:
            if (keys & ~queries).any():
                advice = "in an encoder, a token must attend to the same tokens as each of those does"
                raise _unfit_mask(row, int(queries.argmax()), advice)
            if keys.any():
                padding = np.flatnonzero(queries & ~keys & wanted_padding[row])
                layout.runs.append(Run(row, np.concatenate([np.flatnonzero(keys), padding]), len(padding)))
    return layout


class DecoderLayout:
    """With `counts_padding`, it refuses a row in which the distance between two tokens matters and includes padding."""

    _ADVICE = "a token must attend to itself, unless it is padding, and to just what one earlier token attends to"

    def __init__(
        self,
        blocks: Sequence[_core.AttentionSpec],
        model_type: str,
        masking: Masking,
        *,
        counts_padding: bool,
        is_rigid: bool,
    ) -> None:
        self._masking, self._counts_padding = masking, counts_padding
        self._windows = sorted({block.window or math.inf for block in blocks} or {math.inf})
        self._applies_windows = masking.visible is None or model_type in _WINDOWS_BESIDE_MASK
        self._counts_columns = is_rigid or model_type in _ALIBI_COUNTS_PADDING
        if is_rigid and (masking.visible is not None or masking.starts is not None):
            raise UnsupportedError(
                "a 4D attention_mask and packed sequences are not supported for a model with recurrent layers, or "
                "sparse or chunked attention; give each sequence a row of its own, with a 2D mask"
            )
        if masking.starts is not None and any(block.bfloat16_alibi for block in blocks):
            raise UnsupportedError(
                "position_ids packs several sequences in a row, and this model's ALiBi depends on where each starts; "
                "give each sequence a row of its own"
            )

    def of(self, histories: list[History]) -> Layout:
        layout, masking = Layout(), self._masking
        is_plain = masking.visible is None and masking.starts is None
        tokens = np.arange(masking.real.shape[1])
        for row, history in enumerate(histories):
            # Each step of generation comes here for each row, so the usual case is spared the search for parents.
            if is_plain and masking.real[row].all() and (length := history.unbroken_length()) is not None:
                layout.runs.append(Run(row, tokens, past_length=length, follows=0 if length else None, branch=0))
                layout.histories.append(history.continued(tokens))
            else:
                layout.histories.append(self._add_row(row, history, layout.runs))
        return layout

    def _parents(self, row: int, history: History) -> Numbers:
        """For each new token, the last column before its own that it attends to, or -1."""
        real = np.concatenate([history.branches >= 0, self._masking.real[row]])
        past, columns = len(history), np.arange(len(real))
        if self._masking.visible is None:
            parents = np.concatenate([[-1], np.maximum.accumulate(np.where(real, columns, -1))])[past:-1]
            return parents if self._masking.starts is None else np.where(self._masking.starts[row], -1, parents)
        visible = self._masking.visible[row]
        if (unfit := (np.triu(visible, past + 1) | (visible & ~real)).any(axis=1)).any():
            raise _unfit_mask(row, int(unfit.argmax()), "no token may attend to a later one, or to padding")
        earlier = np.tril(visible, past - 1)
        return np.where(earlier.any(axis=1), columns[-1] - earlier[:, ::-1].argmax(axis=1), -1)

    def _add_row(self, row: int, earlier: History, runs: list[Run]) -> History:
        past, real, parents = len(earlier), self._masking.real[row], self._parents(row, earlier)
        history, waves = earlier.extended(parents), np.zeros(len(real), int)

        def add(tokens: Numbers, padding: int) -> Run:
            parent = int(parents[tokens[0]])
            path = history.path_to(parent)
            run = Run(row, tokens, padding, len(path), int(history.branches[parent]) if len(path) else None)
            waves[tokens] = run.wave = int(waves[parent - past]) + 1 if parent >= past else 0
            self._check(run, np.concatenate([path, past + tokens]), past)
            runs.append(run)
            return run

        tokens = np.flatnonzero(real)
        for part in _split(tokens, parents[tokens[1:]] != past + tokens[:-1]):
            add(part, 0).branch = history.place(past + part)
        if self._counts_padding and len(tokens) < len(real):
            pads = np.flatnonzero(~real & (parents >= 0))
            if self._applies_windows:  # A pad that is a whole window past its parent attends to nothing.
                pads = pads[past + pads - parents[pads] < self._windows[0]]
            for part in _split(pads, np.diff(parents[pads]) != 0):
                add(part, len(part))
        return history

    def _check(self, run: Run, columns: Numbers, past: int) -> None:
        """`columns` are those of the run's past and its own, which the engine takes for neighbours."""
        if self._masking.visible is not None:
            self._check_visible(run, columns, self._masking.visible[run.row, run.tokens])
        if not self._counts_padding or columns[-1] - columns[0] < len(columns):
            return
        places = np.arange(run.past_length, len(columns))
        keys = columns[: len(columns) - run.padding]
        is_distorted = self._counts_columns and keys[-1] - keys[0] >= len(keys)
        for window in self._windows if self._applies_windows else ():
            first = columns[np.maximum(places + 1 - window, 0).astype(int)]
            is_distorted |= bool((past + run.tokens - first >= window).any())
        if is_distorted:
            raise UnsupportedError(
                f"attention_mask hides tokens in the middle of row {run.row}, which a window, ALiBi or a recurrent "
                "layer of this model would count, and the engine cannot; pad on the left"
            )

    def _check_visible(self, run: Run, columns: Numbers, visible: Mask) -> None:
        places = np.arange(len(columns))
        queries = places[run.past_length :, None]
        causal = (places <= queries) & (places < len(columns) - run.padding)
        for window in self._windows:
            expected, given = np.zeros_like(visible), visible
            expected[:, columns] = causal & (places > queries - window)
            if self._applies_windows:
                given = visible & (np.arange(visible.shape[1]) > columns[queries] - window)
            if (unfit := (expected != given).any(axis=1)).any():
                advice = self._ADVICE
                if self._windows[0] < len(columns) and not self._applies_windows:
                    advice += f", and the engine keeps the model's window of {self._windows[0]}, so give a 2D mask"
                raise _unfit_mask(run.row, int(run.tokens[unfit.argmax()]), advice)
