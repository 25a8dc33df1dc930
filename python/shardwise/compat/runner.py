"""Runs transformers' padded batches on the engine, which takes each row's real tokens alone."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shardwise import _core
from shardwise.compat.cache import EngineCache
from shardwise.compat.openmp import rest_pytorchs_threads
from shardwise.errors import ArgumentError, InputError
from shardwise.families.family import Family

Mask = npt.NDArray[np.bool_]

_skips_padding = contextvars.ContextVar("skips_padding", default=False)


@contextlib.contextmanager
def skipping_padding() -> Iterator[None]:
    """For callers that want each row's results as if it had no padding, such as generate."""
    token = _skips_padding.set(True)
    try:
        yield
    finally:
        _skips_padding.reset(token)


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


def _full_mask(given: Any, cache: EngineCache | None, shape: tuple[int, int]) -> Mask:
    """Which of the past and the new tokens are real."""
    rows, count = shape
    past = cache.mask if cache is not None and cache.tickets else np.zeros((rows, 0), bool)
    if len(past) != rows:
        raise InputError(f"the cache has {len(past)} rows and the inputs have {rows}; pass the cache of this batch")
    if given is None:
        return np.concatenate([past, np.ones(shape, bool)], axis=1)
    if not isinstance(given, torch.Tensor) or given.ndim > 2:
        raise InputError("attention_mask is no [batch, tokens] tensor; the engine takes only a mask of padding")
    given = given.cpu()
    mask: Mask = np.atleast_2d((given.float() if given.is_floating_point() else given).detach().numpy() != 0)
    if mask.shape != (rows, past.shape[1] + count):
        raise InputError(
            f"attention_mask has shape {list(mask.shape)} for {rows} rows of {past.shape[1]} cached and {count} new "
            f"tokens; give one of shape {[rows, past.shape[1] + count]}"
        )
    if not np.array_equal(mask[:, : past.shape[1]], past):
        raise InputError(
            "attention_mask masks other tokens than when they were cached; run them again without the cache"
        )
    return mask


def _spread(rows: npt.NDArray[np.float32], picks: npt.NDArray[np.int64], out: torch.Tensor) -> None:
    """out[i] = rows[picks[i]], and zero where that is negative."""
    values = torch.from_numpy(rows).to(out.device)
    if np.array_equal(picks, np.arange(len(rows))):
        out.copy_(values)
    else:
        out.copy_(values[torch.from_numpy(picks.clip(0))])
        out[torch.from_numpy(picks < 0)] = 0


@dataclass(frozen=True)
class Inputs:
    ids: Any = None
    embeddings: Any = None
    token_types: Any = None
    mask: Any = None
    positions: Any = None


@dataclass
class Runner:
    """A padded position gets the values of the real token before it, and zeros if there is none."""

    engine: _core.Engine
    spec: _core.ModelSpec
    family: Family
    device: torch.device
    dtype: torch.dtype
    is_team: bool
    late_scale: float = 1  # The part of the embeddings' scale that the body applies, and not the table's module.
    times: list[float] | None = None  # Milliseconds of each forward pass, while profiling is on.

    def exchange(self, topic: str, mine: bytes) -> list[bytes]:
        return self.engine.exchange(topic, mine)

    def look_up(self, ids: Any) -> torch.Tensor:
        """Rows of the token table."""
        numbers = whole_numbers("input_ids", ids)
        distinct, places = np.unique(numbers.ravel(), return_inverse=True)
        rows = self.engine.look_up(distinct.tolist()).reshape(-1, self.spec.embedding) / self.late_scale
        return torch.from_numpy(rows[places].reshape(*numbers.shape, self.spec.embedding)).to(self.device, self.dtype)

    def _tokens(self, inputs: Inputs) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.float32] | None]:
        """The ids, and what is added to their rows of the table."""
        if (inputs.ids is None) == (inputs.embeddings is None):
            raise InputError("give exactly one of input_ids and inputs_embeds")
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

    def _positions(self, given: Any, mask: Mask, shape: tuple[int, int]) -> npt.NDArray[np.int64] | None:
        if self.spec.alibi_slopes:
            return None
        if given is not None:
            return _per_token("position_ids", given, shape)
        if self.family.positions_skip_padding:
            return None
        return np.broadcast_to(np.arange(mask.shape[1] - shape[1], mask.shape[1]), shape)

    def run(
        self, inputs: Inputs, cache: EngineCache | None, *, kept: Any, hidden: _core.HiddenStates, extend: bool
    ) -> tuple[torch.Tensor | None, tuple[torch.Tensor, ...]]:
        """The logits at the positions that `kept` indexes, unless it is None, and the hidden states."""
        ids, added = self._tokens(inputs)
        mask = _full_mask(inputs.mask, cache, ids.shape)
        past, real = mask[:, : -ids.shape[1]], mask[:, -ids.shape[1] :]
        positions = self._positions(inputs.positions, mask, ids.shape)
        has_types = inputs.token_types is not None and self.spec.token_types
        types = _per_token("token_type_ids", inputs.token_types, ids.shape) if has_types else None
        latest = real.cumsum(axis=1) - 1  # For each position, the real token that stands for it.
        wanted = latest[:, :0] if kept is None else latest[:, kept]
        tickets: list[_core.Ticket | None] = list(cache.tickets if cache is not None else []) or [None] * len(ids)

        requests = {}
        for row in np.flatnonzero(real.any(axis=1)).tolist():
            request = _core.RequestSpec()
            request.prompt = ids[row, real[row]].tolist()
            if kept is not None:
                request.scored_positions = np.unique(wanted[row][wanted[row] >= 0]).tolist()
            request.hidden_states = hidden
            if (earlier := tickets[row]) is not None:
                request.past, request.past_length = earlier.id, int(past[row].sum())
            if positions is not None:
                request.position_ids = positions[row, real[row]].tolist()
            if types is not None:
                request.token_types = types[row, real[row]].tolist()
            if added is not None:
                request.set_embeddings(np.ascontiguousarray(added[row, real[row]]))
            requests[row] = request
        results = self._results(requests, tickets, keep=extend)

        logits = None if kept is None else self._logits(results, wanted)
        states = self._hidden_states(results, latest, hidden)
        if extend and cache is not None:
            cache.extend(tickets, mask)
        return logits, states

    def _results(
        self, requests: dict[int, _core.RequestSpec], tickets: list[_core.Ticket | None], *, keep: bool
    ) -> dict[int, _core.Progress]:
        """Each row's ticket takes the place of its earlier one in `tickets`."""
        for request in requests.values():
            asks = request.scored_positions or request.hidden_states != _core.HiddenStates.NONE
            request.keeps_cache = keep or not asks  # A pass must ask for something.
        if self.device.type == "cpu":
            rest_pytorchs_threads()
        started = dict(zip(requests, self.engine.submit(list(requests.values())), strict=True))
        try:
            results = {row: ticket.result() for row, ticket in started.items()}
        except BaseException:
            for ticket in started.values():
                ticket.cancel()
            raise
        for row, ticket in started.items():
            tickets[row] = ticket
        return results

    def _logits(self, results: dict[int, _core.Progress], wanted: npt.NDArray[np.int64]) -> torch.Tensor:
        logits = torch.zeros((*wanted.shape, self.spec.vocabulary), device=self.device, dtype=self.dtype)
        for row, result in results.items():
            scored = np.unique(wanted[row][wanted[row] >= 0])
            if scored.size:
                picks = np.where(wanted[row] >= 0, np.searchsorted(scored, wanted[row]), -1)
                _spread(result.logits.reshape(len(scored), -1), picks, logits[row])
        return logits

    def _hidden_states(
        self, results: dict[int, _core.Progress], latest: npt.NDArray[np.int64], hidden: _core.HiddenStates
    ) -> tuple[torch.Tensor, ...]:
        if hidden == _core.HiddenStates.NONE:
            return ()
        inner = len(self.spec.layers) if hidden == _core.HiddenStates.ALL else 0
        widths = [self.spec.hidden] * inner + [self.spec.embedding]
        stride = max(self.spec.hidden, self.spec.embedding)
        rows = [result.hidden.reshape(len(widths), -1, stride) for result in results.values()]
        counts = latest[:, -1] + 1
        is_padded = counts.sum() < latest.size
        if is_padded:
            rows.append(np.zeros((len(widths), 1, stride), np.float32))  # For positions before any real token.
        packed = torch.from_numpy(rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1))
        packed = packed.to(self.device).to(self.dtype)
        if is_padded:
            picks = np.where(latest < 0, -1, latest + (counts.cumsum() - counts)[:, None])
            packed = packed[:, torch.from_numpy(picks.ravel())]
        states = packed.view(len(widths), *latest.shape, stride)
        return tuple(states[index, :, :, :width].contiguous() for index, width in enumerate(widths))
