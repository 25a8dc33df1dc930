"""`score`: the log-probabilities of given completions, from one forward pass each."""

import array
import functools
from collections.abc import Mapping
from typing import Any, TypedDict

from shardwise import _core
from shardwise._util import arguments
from shardwise.errors import InputError
from shardwise.generation import columns
from shardwise.generation.adapters import adapter_number
from shardwise.generation.batch import Batch, Decoder
from shardwise.generation.padding import Padding
from shardwise.generation.prompts import Given, Prompt
from shardwise.generation.streaming import top_logprobs
from shardwise.results import Completion, Score
from shardwise.text import require_tokenizer

# SentencePiece puts a space before a text. Behind other text, an anchor, a completion gets none.
# The second anchor is for a completion whose white space would merge with the first.
_ANCHORS = ("\n", "0")


class ScoreOptions(TypedDict, total=False):
    """The options of `generate` that apply to `score`."""

    top_logprobs: int | None
    adapter: str | None
    pad_token_id: int | None


def scoring_request(ids: list[int], first: int, alternatives: int, adapter: int) -> _core.RequestSpec:
    """Asks for the log-probabilities of `ids[first:]`."""
    request = _core.RequestSpec()
    request.prompt, request.scored_positions = ids, list(range(first - 1, len(ids) - 1))
    request.logprobs, request.top_logprobs, request.adapter = True, alternatives, adapter
    return request


class Scoring:
    """Reads and checks everything when it is made."""

    def __init__(
        self, decoder: Decoder, given: Given, completions: Any, options: Mapping[str, Any], *, progress: bool
    ) -> None:
        known = ScoreOptions.__annotations__
        arguments.refuse_unknown("score", (name for name in options if name not in known), known, {})
        self._decoder = decoder
        top = options.get("top_logprobs")
        self._top_logprobs = 0 if top is None else arguments.integer("top_logprobs", top)
        self._adapter = adapter_number(decoder.spec, options.get("adapter"))
        self._completions: list[list[Any]] = []  # Of each prompt: text, or ids.
        self._are_lists: list[bool] = []
        self._batch = batch = Batch(decoder, given, progress=progress)
        if completions is None:
            raise arguments.wrong_type("completions", completions, "text, token ids or a Completion for each prompt")
        padding = Padding.of(decoder.defaults, options, decoder.tokenizer)
        batch.read(padding, "completions", completions if given.batched else [completions], self._read_completions)
        for index, (prompt, own) in enumerate(zip(batch.prompts, self._completions, strict=True)):
            with batch.naming(index):
                own[:] = [self._encode(prompt, entry) if isinstance(entry, str) else entry for entry in own]
                batch.requests.append([self._request(prompt, ids) for ids in own if ids])

    def _read_completions(self, entry: Any) -> None:
        entry = columns.listed(entry)
        first = arguments.plain(entry[0]) if isinstance(entry, list | tuple) and entry else None
        self._are_lists.append(isinstance(first, str | Completion | list | tuple | range))
        self._completions.append([_read(one) for one in (entry if self._are_lists[-1] else [entry])])

    def _encode(self, prompt: Prompt, text: str) -> list[int]:
        tokenizer = require_tokenizer(self._decoder.tokenizer, "a text completion", "token ids")
        encode = functools.partial(tokenizer.encode, limit=self._decoder.spec.context, add_special_tokens=False)
        for anchor in ("",) if prompt.opens_turn else _ANCHORS:
            before, ids = encode(anchor), encode(anchor + text)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        raise InputError("this tokenizer cannot encode a completion apart from its prompt; give token ids")

    def _request(self, prompt: Prompt, ids: Any) -> _core.RequestSpec:
        length, context = len(prompt.ids) + len(ids), self._decoder.spec.context
        if not prompt.ids:
            raise InputError("the prompt is empty, so nothing predicts the completion's first token; give at least one")
        if length > context:
            raise InputError(
                f"the prompt and its completion have {length} tokens, but the model's context holds {context}; "
                "shorten them"
            )
        request = scoring_request([*prompt.ids, *ids], len(prompt.ids), self._top_logprobs, self._adapter)
        self._batch.check(request, length - 1)
        return request

    def results(self) -> Any:
        def result(index: int, outcomes: list[_core.Progress]) -> Score | list[Score]:
            scored = iter(outcomes)
            scores = [self._score(next(scored) if ids else None) for ids in self._completions[index]]
            return scores if self._are_lists[index] else scores[0]

        return self._batch.run("Scoring", result)

    def _score(self, outcome: _core.Progress | None) -> Score:
        """An empty completion has no request, and so no outcome."""
        if outcome is None:
            return Score([], [], [] if self._top_logprobs else None)
        return Score(outcome.tokens, outcome.logprobs, top_logprobs(outcome) if self._top_logprobs else None)


def _read(completion: Any) -> "str | array.array[int]":
    if isinstance(completion, str):
        return arguments.text("completion", completion)
    ids = completion.token_ids if isinstance(completion, Completion) else columns.listed(completion)
    if not isinstance(ids, list | tuple | range):
        raise arguments.wrong_type("completion", completion, "text, token ids or a Completion")
    return array.array("i", arguments.integers("completion", ids))
