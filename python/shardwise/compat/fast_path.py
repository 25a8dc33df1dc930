"""Runs ordinary generate calls in the engine's own loop.

transformers has by then merged all settings into processors and stopping criteria, so those are what is read here.
A call with any that the engine lacks is left to transformers' loop.
"""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

from shardwise import _core
from shardwise._util import arguments
from shardwise.compat.cache import CACHE
from shardwise.compat.masks import Mask, text_positions
from shardwise.compat.runner import Runner, whole_numbers
from shardwise.errors import InputError

# In the order in which the engine applies them.
_PROCESSORS = [
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
]
_CRITERIA = [transformers.MaxLengthCriteria, transformers.EosTokenCriteria]
_PLAIN_ARGUMENTS = {CACHE, "attention_mask", "position_ids", "use_cache", "logits_to_keep", "cache_position"}


@dataclass
class Recipe:
    real: Mask  # Of the prompt's tokens.
    seen: Mask  # Those that the repetition penalty counts. In some releases of transformers, padding is.
    max_new_tokens: int = 0
    min_new_tokens: int = 0
    end_tokens: list[int] = field(default_factory=list)
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": 1.0})  # The engine's options.

    def _add_criteria(self, criteria: Any) -> bool:
        kinds = [type(criterion) for criterion in criteria]
        if not kinds or kinds != _CRITERIA[: len(kinds)]:
            return False
        self.max_new_tokens = criteria[0].max_length - self.real.shape[1]
        self.end_tokens = criteria[1].eos_token_id.flatten().tolist() if len(criteria) > 1 else []
        return bool(self.max_new_tokens > 0)

    def _add_penalty(self, processor: Any) -> bool:
        self.sampling["repetition_penalty"] = processor.penalty
        ignored = np.reshape(arguments.plain(processor.prompt_ignore_length) or 0, (-1, 1))
        self.seen &= np.arange(self.real.shape[1]) >= ignored
        return not (self.real & ~self.seen).any()

    def _add_processor(self, processor: Any) -> bool:
        settings = vars(processor)
        if "penalty" in settings:
            return self._add_penalty(processor)
        if "eos_token_id" in settings:
            least = sum(settings.get(name, 0) for name in ("min_length", "prompt_length_to_skip", "min_new_tokens"))
            self.min_new_tokens = max(self.min_new_tokens, least - self.real.shape[1])
            return bool(processor.eos_token_id.flatten().tolist() == self.end_tokens)
        self.sampling |= {name: settings[name] for name in settings.keys() & {"temperature", "top_k", "top_p", "min_p"}}
        return bool(settings.get("min_tokens_to_keep", 1) == 1 and settings.get("filter_value", -math.inf) == -math.inf)

    @classmethod
    def read(cls, ids: torch.Tensor, processors: Any, criteria: Any, config: Any, given: Any) -> "Recipe | None":
        """`given` holds the model's other arguments."""
        real, kinds = _real_tokens(ids, given), [type(processor) for processor in processors]
        if real is None or config.return_dict_in_generate or kinds != [kind for kind in _PROCESSORS if kind in kinds]:
            return None
        recipe = cls(real, np.ones_like(real))
        if not (recipe._add_criteria(criteria) and all(map(recipe._add_processor, processors))):
            return None
        if not config.do_sample:
            recipe.sampling["temperature"] = 0
        return recipe


def _real_tokens(ids: torch.Tensor, given: dict[str, Any]) -> Mask | None:
    """The prompt's mask, or None if the model's arguments need more than each row's real tokens."""
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    given = {name: value for name, value in given.items() if not (isinstance(value, dict) and not value)}
    if given.keys() - _PLAIN_ARGUMENTS or not getattr(given.get(CACHE), "is_private", CACHE not in given):
        return None
    mask = (given["attention_mask"] != 0).cpu().numpy() if "attention_mask" in given else np.ones(ids.shape, bool)
    if mask.shape != ids.shape or not mask.any(axis=1).all():
        return None
    if "position_ids" in given:
        positions = text_positions(given["position_ids"]).cpu().numpy()
        if positions.shape not in (mask.shape, mask[:1].shape) or (mask & (positions != mask.cumsum(axis=1) - 1)).any():
            return None
    return np.asarray(mask)


def _requests(runner: Runner, recipe: Recipe, ids: torch.Tensor) -> list[_core.RequestSpec]:
    samples = recipe.sampling["temperature"] > 0
    seed = int(torch.randint(2**62, (), device=ids.device)) if samples else 0
    vocabulary = range(runner.spec.vocabulary)
    requests = []
    for draw, row in enumerate(whole_numbers("input_ids", ids)):
        real, seen = recipe.real[draw], recipe.seen[draw]
        request = _core.RequestSpec()
        request.prompt, request.seed, request.draw = row[real].tolist(), seed, draw
        request.also_penalised = [token for token in np.unique(row[seen & ~real]).tolist() if token in vocabulary]
        request.max_new_tokens = min(recipe.max_new_tokens, runner.spec.context)
        request.min_new_tokens = min(recipe.min_new_tokens, runner.spec.context)
        request.end_tokens = [token for token in recipe.end_tokens if token in vocabulary]
        for name, value in recipe.sampling.items():
            setattr(request.sampling, name, min(value, len(vocabulary)) if name == "top_k" else value)
        requests.append(request)
    return requests


def _timed_tokens(tickets: list[_core.Ticket], times: list[float]) -> list[list[int]]:
    """Each step counts as one forward pass. Steps that arrive together share their time."""
    rows: list[list[int]] = []
    steps, clock = 0, time.perf_counter()
    for ticket in tickets:
        rows.append([])
        finish = _core.Finish.RUNNING
        while finish == _core.Finish.RUNNING:
            progress = ticket.next()
            rows[-1] += progress.tokens
            finish = progress.finish
            if (new := len(rows[-1]) - steps) > 0:
                start, clock, steps = clock, time.perf_counter(), steps + new
                times += [1000 * (clock - start) / new] * new
    return rows


def generate(runner: Runner, recipe: Recipe, ids: torch.Tensor, padding: int) -> torch.Tensor:
    tickets = runner.engine.submit(_requests(runner, recipe, ids))
    try:
        rows = [t.result().tokens for t in tickets] if runner.times is None else _timed_tokens(tickets, runner.times)
    finally:
        for ticket in tickets:
            ticket.cancel()
    if any(len(row) < recipe.max_new_tokens and row[-1] not in recipe.end_tokens for row in rows):
        room = runner.spec.context - int(recipe.real.sum(axis=1).max())
        raise InputError(
            f"generation reached the end of the model's context of {runner.spec.context} tokens, short of "
            f"{recipe.max_new_tokens} new ones; set max_new_tokens to {room} or less, or shorten the prompt"
        )
    width = max(map(len, rows))
    return torch.cat([ids, ids.new_tensor([row + [padding] * (width - len(row)) for row in rows])], dim=1)
