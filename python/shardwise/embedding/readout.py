"""The forward passes of an input, and the row that their results make."""

import math
from collections.abc import Sequence

import numpy as np

from shardwise import _core
from shardwise.embedding.frames import Tokens
from shardwise.embedding.layers import Layer, Rows
from shardwise.embedding.recipe import Recipe, Source
from shardwise.errors import InputError, NonFiniteError
from shardwise.families.family import Family

_POOLINGS = {
    "cls": _core.Pooling.FIRST,
    "lasttoken": _core.Pooling.LAST,
    "max": _core.Pooling.MAX,
    "mean": _core.Pooling.MEAN,
    "mean_sqrt_len_tokens": _core.Pooling.MEAN,
    "weightedmean": _core.Pooling.WEIGHTED_MEAN,
}


class Readout:
    def __init__(
        self, recipe: Recipe, family: Family, spec: _core.ModelSpec, pad: int | None, layers: Sequence[Layer]
    ) -> None:
        self._recipe, self._layers, self._width, self._vocabulary = recipe, layers, spec.embedding, spec.vocabulary
        is_classifier = recipe.source is Source.CLASSIFIER
        self._modes = ("lasttoken" if spec.causal else "cls",) if is_classifier else recipe.poolings
        self._trailing_pad = pad if is_classifier and spec.causal else None
        self._position_pad = pad if family.positions_follow_pad_id else None
        self._passes = max(len(self._modes), 1)  # For each input, since a pass pools in one way.

    def _skipped(self, tokens: Tokens) -> int:
        return 0 if self._recipe.include_prompt else tokens.prompt_length

    def check(self, name: str, tokens: Tokens) -> None:
        if len(tokens.ids) <= self._skipped(tokens):
            raise InputError(f"{name} has no tokens{' after the prompt' * bool(tokens.ids)}; give some text")
        if not 0 <= min(tokens.ids) <= max(tokens.ids) < self._vocabulary:
            raise InputError(f"{name} has an id outside the vocabulary; use ids from 0 to {self._vocabulary - 1}")

    def requests(self, inputs: Sequence[Tokens]) -> list[_core.RequestSpec]:
        return [self._request(tokens, mode) for tokens in inputs for mode in self._modes or [None]]

    def _request(self, tokens: Tokens, mode: str | None) -> _core.RequestSpec:
        request, ids = _core.RequestSpec(), tokens.ids
        if ids[-1] == self._trailing_pad:  # A decoder's classifier reads the last token that is not the pad token.
            ids = ids[: 1 + max((place for place, token in enumerate(ids) if token != self._trailing_pad), default=0)]
        request.prompt = ids
        if tokens.types:
            request.token_types = tokens.types
        if (pad := self._position_pad) is not None:
            counts = np.array(ids) != pad
            request.position_ids = (pad + np.cumsum(counts) * counts).tolist()
        if mode is None:
            request.scored_positions = [len(ids) - 1]
        else:
            request.hidden_states = _core.HiddenStates.LAST
            request.pooling, request.pooled_from = _POOLINGS[mode], self._skipped(tokens)
        return request

    def read(self, inputs: Sequence[Tokens], index: int, result: _core.Progress) -> Rows:
        """The little that is needed of the result of one of these inputs' requests."""
        if not self._modes:
            true, *false = result.logits[list(self._recipe.score_tokens)]
            return np.array([true - sum(false)], np.float32)
        tokens, mode = inputs[index // self._passes], self._modes[index % self._passes]
        scale = math.sqrt(len(tokens.ids) - self._skipped(tokens)) if mode == "mean_sqrt_len_tokens" else 1
        row: Rows = result.hidden[: self._width] * np.float32(scale)
        return row

    def rows(self, pooled: Sequence[Rows]) -> Rows:
        """From what `read` gave for all the passes of some inputs, in their order."""
        rows = np.concatenate(pooled).reshape(len(pooled) // self._passes, -1)
        if not np.isfinite(rows).all():
            raise NonFiniteError('the model\'s states hold NaN or infinity; load it with dtype="bfloat16" or "float32"')
        for layer in self._layers:
            rows = layer(rows)
        return rows
