"""Runs transformers' masked batches on the engine, which takes runs of tokens that attend to each other."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shardwise import _core
from shardwise.compat.cache import EngineCache, History
from shardwise.compat.gathering import gather_hidden_states, gather_logits
from shardwise.compat.masks import Mask, Masking, Numbers, read_masking
from shardwise.compat.openmp import rest_pytorchs_threads
from shardwise.compat.runs import DecoderLayout, Layout, Run, encoder_layout
from shardwise.errors import ArgumentError, InputError, UnsupportedError
from shardwise.families.family import Family

_skips_padding = contextvars.ContextVar("skips_padding", default=False)


@contextlib.contextmanager
def skipping_padding() -> Iterator[None]:
    """For generate and for an encoder's classifier, which want each row's results as if it had no padding."""
    token = _skips_padding.set(True)
    try:
        yield
    finally:
        _skips_padding.reset(token)


def padding_shift_of(body: Any, dtype: torch.dtype) -> npt.NDArray[np.float32] | None:
    """OPT gives padding position -1, whose embedding the engine does not load. This turns position 0's into that one.

    None for other models, and where embeddings are projected, since the engine takes additions only before that.
    """
    table: Any = getattr(body, "embed_positions", None)
    if not hasattr(table, "offset") or table.weight.is_meta or body.project_in is not None:
        return None
    before, first = table.weight[table.offset - 1 : table.offset + 1].detach().to(dtype).float().cpu().numpy()
    return np.asarray(before - first)


def whole_numbers(name: str, tensor: Any) -> npt.NDArray[np.int64]:
    if not isinstance(tensor, torch.Tensor) or tensor.is_floating_point():
        kind = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise ArgumentError(f"{name} is of type {kind}; give a tensor of whole numbers")
    numbers: npt.NDArray[np.int64] = tensor.cpu().numpy().astype(np.int64)
    if numbers.size and np.abs(numbers).max() >= 2**31:
        raise InputError(f"{name} holds {np.abs(numbers).max()}, which is far too large; correct it")
    return numbers


def _per_token(name: str, tensor: Any, shape: tuple[int, int]) -> npt.NDArray[np.int64]:
    numbers = whole_numbers(name, tensor)
    if numbers.shape == shape:
        return numbers
    if numbers.ndim not in (1, 2) or numbers.shape[-1] != shape[1] or numbers.size not in (shape[1], np.prod(shape)):
        raise InputError(f"{name} has shape {list(numbers.shape)} for inputs of shape {list(shape)}; make them alike")
    return np.broadcast_to(numbers, shape)


def _require_counted(positions: npt.NDArray[np.int64], real: Mask, histories: list[History]) -> None:
    """transformers rotates a pooled key by its place among the real tokens, whatever the ids of those."""
    earlier = np.array([[(history.branches >= 0).sum()] for history in histories])
    if (positions != earlier + real.cumsum(axis=1) - 1)[real].any():
        raise UnsupportedError(
            "position_ids must count each row's real tokens from 0 in a model with pooled keys; omit it"
        )


def _histories(cache: EngineCache | None, rows: int) -> list[History]:
    histories = cache.rows if cache is not None and cache.rows else [History.empty()] * rows
    if len(histories) != rows:
        raise InputError(
            f"the cache has {len(histories)} rows and the inputs have {rows}; pass the cache of this batch"
        )
    return histories


def _check_cache_positions(given: Any, past: int, count: int) -> None:
    if not np.array_equal(whole_numbers("cache_position", given).ravel(), np.arange(past, past + count)):
        raise UnsupportedError(
            f"cache_position is not {past} to {past + count - 1}, and the engine only appends to its cache; "
            "omit it, and use position_ids or the cache's crop()"
        )


@dataclass(frozen=True)
class Inputs:
    ids: Any = None
    embeddings: Any = None
    token_types: Any = None
    mask: Any = None
    positions: Any = None
    cache_positions: Any = None
    may_be_packed: bool = False  # Whether `positions` can mark several sequences in a row.


@dataclass(frozen=True)
class _Tokens:
    """Arrays [rows, new tokens], and for `added` a last dimension of the embedding's width."""

    ids: Numbers
    added: npt.NDArray[np.float32] | None  # To the ids' rows of the table.
    positions: Numbers | None
    types: Numbers | None


@dataclass(frozen=True)
class Outputs:
    """The masks are [rows, logits of a row]."""

    logits: torch.Tensor | None
    hidden_states: tuple[torch.Tensor, ...]
    undefined: Mask  # Padding that attends to nothing.
    left_out: Mask  # Padding that transformers gives a result, at a position or with an id that the engine lacks.


@dataclass
class Runner:
    """Padding that is not run gets the values of the real token before it, and zeros if there is none."""

    engine: _core.Engine
    spec: _core.ModelSpec
    family: Family
    device: torch.device
    dtype: torch.dtype
    is_multiprocess: bool
    late_scale: float = 1  # The part of the embeddings' scale that the body applies, and not the table's module.
    padding_shift: npt.NDArray[np.float32] | None = None  # As padding_shift_of describes.
    separates_packed: bool = False  # Whether the model takes position_ids that start again for a new sequence.
    head_reads_padding: bool = False  # As one that takes a softmax over all positions does.
    times: list[float] | None = None  # Milliseconds of each forward pass, while profiling is on.

    @functools.cached_property
    def _attentions(self) -> list[_core.AttentionSpec]:
        return self.spec.attentions

    @functools.cached_property
    def _has_alibi(self) -> bool:
        return any(block.alibi_slopes for block in self._attentions)

    @functools.cached_property
    def _is_recurrent(self) -> bool:
        return self.spec.is_recurrent

    @functools.cached_property
    def is_rigid(self) -> bool:
        """Whether a recurrent state, chunks or chosen keys leave no way to pass over a token, or to run padding."""
        is_sparse = any(indexer.top_k for indexer in self.spec.indexers) or bool(self.spec.compressed_attentions)
        return self._is_recurrent or is_sparse or any(block.chunked for block in self._attentions)

    def exchange(self, topic: str, mine: bytes) -> list[bytes]:
        return self.engine.exchange(topic, mine)

    def look_up(self, ids: Any) -> torch.Tensor:
        """Rows of the token table."""
        numbers = whole_numbers("input_ids", ids)
        distinct, places = np.unique(numbers.ravel(), return_inverse=True)
        rows = self.engine.look_up(distinct.tolist()).reshape(-1, self.spec.embedding) / self.late_scale
        if self.spec.embedding_norm and not self.spec.embedding_norm_weight:  # The table's module applies such a norm.
            rows /= np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + self.spec.norm_epsilon)
        return torch.from_numpy(rows[places].reshape(*numbers.shape, self.spec.embedding)).to(self.device, self.dtype)

    def _tokens(self, inputs: Inputs) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.float32] | None]:
        """The ids, and what is added to their rows of the table."""
        if (inputs.ids is None) == (inputs.embeddings is None):
            raise InputError("give exactly one of input_ids and inputs_embeds")
        if inputs.embeddings is not None and not self.spec.takes_embeddings:
            raise UnsupportedError(
                f"inputs_embeds is not supported for this {self.family.model_type} model; give input_ids"
            )
        added = None
        if inputs.embeddings is None:
            ids = np.atleast_2d(whole_numbers("input_ids", inputs.ids))
            ids = ids.reshape(math.prod(ids.shape[:-1]), ids.shape[-1])
        else:
            added = inputs.embeddings.detach().to("cpu", torch.float32).numpy() * self.late_scale
            if added.ndim != 3 or added.shape[2] != self.spec.embedding:
                raise InputError(
                    f"inputs_embeds has shape {list(added.shape)}; give [batch, tokens, {self.spec.embedding}]"
                )
            ids = np.full(added.shape[:2], self.spec.vocabulary)  # The id without a row.
        if ids.size == 0:
            raise InputError(f"the inputs have shape {list(ids.shape)}; give at least one token")
        if inputs.token_types is not None and not self.spec.token_types:  # Such a model takes them for tokens.
            types = self.look_up(inputs.token_types).to("cpu", torch.float32).numpy()
            _per_token("token_type_ids", inputs.token_types.flatten(0, -2), ids.shape)
            types = np.broadcast_to(types.reshape(-1, *types.shape[-2:]), (*ids.shape, self.spec.embedding))
            added = types if added is None else added + types
        return ids, added

    def _read(self, inputs: Inputs, cache: EngineCache | None) -> tuple[_Tokens, Masking, list[History]]:
        ids, added = self._tokens(inputs)
        histories = _histories(cache, len(ids))
        past, count = len(histories[0]), ids.shape[1]
        if inputs.cache_positions is not None and not _skips_padding.get():
            _check_cache_positions(inputs.cache_positions, past, count)
        positions = None
        if inputs.positions is not None and (inputs.may_be_packed or not self._has_alibi):
            positions = _per_token("position_ids", inputs.positions, ids.shape)
        masking = read_masking(inputs.mask, positions if inputs.may_be_packed else None, histories, count)
        if positions is not None and self.spec.compressed_attentions and masking.starts is None:
            _require_counted(positions, masking.real, histories)
        if self._has_alibi:
            positions = None
        elif positions is None and not self.family.positions_skip_padding:
            positions = np.broadcast_to(np.arange(past, past + count), ids.shape)
        has_types = inputs.token_types is not None and self.spec.token_types
        types = _per_token("token_type_ids", inputs.token_types, ids.shape) if has_types else None
        return _Tokens(ids, added, positions, types), masking, histories

    def _layout(self, masking: Masking, histories: list[History], hidden: _core.HiddenStates) -> Layout:
        skips = _skips_padding.get()
        if self.spec.causal:
            layout = DecoderLayout(
                self._attentions, self.family.model_type, masking, counts_padding=not skips, is_rigid=self.is_rigid
            )
            return layout.of(histories)
        wanted = np.full(masking.real.shape, not skips or hidden == _core.HiddenStates.ALL)
        wanted[:, 0] = True  # A classifier reads the first position, even if that is padding.
        return encoder_layout(masking, wanted)

    def _runnable(self, run: Run, tokens: _Tokens, wanted: Mask) -> Run:
        """Cuts a run's padding before the first token that the engine cannot take, and after the last one wanted."""
        first = len(run.tokens) - run.padding
        pads = run.tokens[first:]
        fits = run.past_length + first + np.arange(run.padding) < (0 if self.is_rigid else self.spec.context)
        ids = tokens.ids[run.row, pads]
        fits &= (ids >= 0) & (ids < self.spec.vocabulary + (tokens.added is not None))
        if tokens.positions is not None:
            fits &= (tokens.positions[run.row, pads] >= 0) & (tokens.positions[run.row, pads] < self.spec.context)
        elif not self._has_alibi:
            fits &= self.padding_shift is not None
        count = int(np.flatnonzero(np.logical_and.accumulate(fits) & wanted[pads]).max(initial=-1)) + 1
        return dataclasses.replace(run, tokens=run.tokens[: first + count], padding=count)

    def run(
        self, inputs: Inputs, cache: EngineCache | None, *, kept: Any, hidden: _core.HiddenStates, extend: bool
    ) -> Outputs:
        """The logits at the positions that `kept` indexes, unless it is None, and the hidden states."""
        tokens, masking, histories = self._read(inputs, cache)
        layout = self._layout(masking, histories, hidden)
        places = np.arange(tokens.ids.shape[1])
        kept_places = places[:0] if kept is None else places[kept]
        wanted = np.full(len(places), hidden != _core.HiddenStates.NONE)
        wanted[kept_places] = True

        runs, defined, is_run = [], np.zeros(tokens.ids.shape, bool), np.zeros(tokens.ids.shape, bool)
        for whole in layout.runs:
            run = self._runnable(whole, tokens, wanted) if whole.padding else whole
            defined[run.row, whole.tokens] = is_run[run.row, run.tokens] = True
            runs += [run] * bool(run.tokens.size)
        left_out = defined & ~is_run
        if self.head_reads_padding and left_out.any():
            raise UnsupportedError(
                "the model's head reads padding whose position or id the engine has no embedding for; "
                "run each row without padding"
            )
        # For each position, the one whose results it gets, or -1.
        sources = np.where(is_run, places, np.maximum.accumulate(np.where(masking.real, places, -1), axis=1))
        scored = np.zeros((len(sources), len(places) + 1), bool)  # The last column takes the -1s.
        scored[np.arange(len(sources))[:, None], sources[:, kept_places]] = True

        requests = [self._request(run, tokens, scored[run.row], hidden) for run in runs]
        if tokens.positions is not None and not _skips_padding.get():
            longest = int(tokens.positions.max()) + 1  # transformers scales every row's rotary embedding by this.
            for request in requests:
                request.rotary_length = min(longest, self.spec.context)
        results = list(zip(runs, self._results(runs, requests, layout.histories, keep=extend), strict=True))
        logits = None
        if kept is not None:
            shape = (len(sources), len(kept_places), self.spec.vocabulary)
            logits = torch.zeros(shape, device=self.device, dtype=self.dtype)
            gather_logits(results, scored, sources[:, kept_places], logits)
        outputs = Outputs(
            logits=logits,
            hidden_states=gather_hidden_states(results, sources, self.spec, hidden, self.device, self.dtype),
            undefined=~defined[:, kept_places],
            left_out=left_out[:, kept_places],
        )
        if extend and cache is not None:
            cache.rows, cache.is_recurrent = layout.histories, self._is_recurrent
        return outputs

    def _request(self, run: Run, tokens: _Tokens, scored: Mask, hidden: _core.HiddenStates) -> _core.RequestSpec:
        request, own = _core.RequestSpec(), (run.row, run.tokens)
        request.prompt, request.padding, request.past_length = tokens.ids[own].tolist(), run.padding, run.past_length
        request.scored_positions = np.flatnonzero(scored[run.tokens]).tolist()
        request.hidden_states = hidden
        added = None if tokens.added is None else tokens.added[own]
        if tokens.positions is not None:
            request.position_ids = tokens.positions[own].tolist()
        elif run.padding and self.padding_shift is not None:
            request.position_ids = [0] * run.padding
            added = np.tile(self.padding_shift, (run.padding, 1)) + (0 if added is None else added)
        if tokens.types is not None:
            request.token_types = tokens.types[own].tolist()
        if added is not None:
            request.set_embeddings(np.ascontiguousarray(added))
        return request

    def _results(
        self, runs: list[Run], requests: list[_core.RequestSpec], histories: list[History], *, keep: bool
    ) -> list[_core.Progress]:
        """Each run's ticket takes the place of the earlier one of its branch."""
        if self.device.type == "cpu":
            rest_pytorchs_threads()
        followed = {(run.row, run.follows) for run in runs}
        results: dict[int, _core.Progress] = {}
        order = sorted(range(len(runs)), key=lambda index: runs[index].wave)
        for _, members in itertools.groupby(order, lambda index: runs[index].wave):
            wave = {index: (runs[index], requests[index]) for index in members}
            for run, request in wave.values():
                if run.follows is not None and (earlier := histories[run.row].tickets[run.follows]) is not None:
                    request.past = earlier.id
                asks = request.hidden_states != _core.HiddenStates.NONE or request.scored_positions
                is_needed = run.branch is not None and (keep or (run.row, run.branch) in followed)
                request.keeps_cache = is_needed or not asks  # A pass must ask for something.
            tickets = dict(zip(wave, self.engine.submit([request for _, request in wave.values()]), strict=True))
            try:
                results |= {index: ticket.result() for index, ticket in tickets.items()}
            except BaseException:
                for ticket in tickets.values():
                    ticket.cancel()
                raise
            for index, (run, _) in wave.items():
                if run.branch is not None:
                    histories[run.row].tickets[run.branch] = tickets[index]
        return [results[index] for index in range(len(runs))]
