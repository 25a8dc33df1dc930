"""`generate` and `stream`: each prompt's options on top of the call's, as requests."""

import collections
import contextlib
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise import _core
from shardwise._util import arguments
from shardwise.errors import ArgumentError, Error, InputError
from shardwise.generation import Settings, blaming_defaults
from shardwise.generation.batch import Batch, Decoder
from shardwise.generation.constraints import Constraints
from shardwise.generation.options import CONSTRAINTS, require_known
from shardwise.generation.padding import Padding
from shardwise.generation.prompts import CHAT_ARGUMENTS, Given, Prompt
from shardwise.generation.seeds import random_streams, read_seed
from shardwise.generation.streaming import Speller, Stream, completion
from shardwise.results import Completion
from shardwise.tools import ToolUse

_RUN_TOKENS = 2**18  # Of the prompts whose requests are made together, and whose ids are Python lists meanwhile.


@dataclass(frozen=True, eq=False)
class _Choice:
    """Options that prompts have in common. Their rules and their grammar are then made once."""

    options: Mapping[str, Any]
    settings: Settings

    def splits_reasoning(self, prompt: Prompt) -> bool:
        """A constrained reply's text is what the constraint describes, and so lacks the reasoning before it."""
        return prompt.opens_turn and any(self.options.get(name) is not None for name in CONSTRAINTS)


def _key(value: Any) -> Hashable:
    """Equal only for equal values, unlike a repr, which shortens arrays."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return id(value)  # Its `_Choice` keeps it alive.


class Generation:
    """Reads and checks everything when it is made."""

    def __init__(
        self, decoder: Decoder, given: Given, options: Mapping[str, Any], prompt_options: Any, *, progress: bool
    ) -> None:
        self._decoder = decoder
        self._shared = options
        self._constraints = Constraints(decoder.tokenizer)
        self._known: dict[Hashable, _Choice] = {}
        self._choices: list[_Choice] = []
        self._own_seeds: dict[int, int] = {}
        for name in options:
            require_known(name)
        if prompt_options is None and given.batched:  # These mistakes are no prompt's, and show before any is read.
            self._constraints.grammar(self._choice({}).options, (), opens_turn=False)
        with blaming_defaults(decoder.defaults, options):
            padding = Padding.of(decoder.defaults, options, decoder.tokenizer)
        self._batch = Batch(decoder, given, progress=progress)
        self._batch.read(padding, "prompt_options", prompt_options, self._read_options)

    def _read_options(self, entry: Any) -> dict[str, Any]:
        """Returns those that are for the chat template."""
        if entry is None:
            entry = {}
        if not isinstance(entry, Mapping) or not all(isinstance(name, str) for name in entry):
            raise arguments.wrong_type("prompt_options", entry, 'a dict such as {"max_new_tokens": 8}, or None')
        if "pad_token_id" in entry:
            raise ArgumentError("pad_token_id is the same for all prompts; pass it as a keyword")
        if "seed" in entry:
            self._own_seeds[len(self._choices)] = read_seed("seed", arguments.plain(entry["seed"]))
        own = {name: value for name, value in entry.items() if name not in ("seed", *CHAT_ARGUMENTS)}
        self._choices.append(self._choice(own))
        return {name: entry[name] for name in CHAT_ARGUMENTS if name in entry}

    def _choice(self, own: Mapping[str, Any]) -> _Choice:
        key = tuple((name, _key(value)) for name, value in own.items())
        if key not in self._known:
            # A prompt's limit on the whole length must not lose to the call's limit on new tokens.
            displaced = {name.replace("_length", "_new_tokens") for name, value in own.items() if value is not None}
            options = {name: value for name, value in self._shared.items() if name not in displaced}
            options |= {**own, "seed": None}
            with blaming_defaults(self._decoder.defaults, options):
                self._known[key] = _Choice(options, Settings(self._decoder.defaults, options, self._decoder.spec))
        return self._known[key]

    def _runs(self) -> Iterator[list[int]]:
        """Indices of prompts whose requests differ only in their ids and their draws."""
        alike = collections.defaultdict(list)
        for index, (choice, prompt) in enumerate(zip(self._choices, self._batch.prompts, strict=True)):
            alike[choice, prompt.is_chat, prompt.opens_turn].append(index)
        for indices in alike.values():
            first = tokens = 0
            for end, index in enumerate(indices, 1):
                tokens += len(self._batch.prompts[index].ids)
                if tokens >= _RUN_TOKENS or end == len(indices):
                    yield indices[first:end]
                    first, tokens = end, 0

    def _requests(self, run: Sequence[int]) -> list[_core.RequestSpec]:
        choice, prompts, tokenizer = self._choices[run[0]], self._batch.prompts, self._decoder.tokenizer
        first, count = prompts[run[0]], choice.settings.sequences
        turn_ends = tokenizer.chat_end_tokens if tokenizer and first.is_chat else []
        if choice.splits_reasoning(first):
            turn_ends = [*turn_ends, *self._constraints.reply_format.end_tokens]
        with blaming_defaults(self._decoder.defaults, choice.options):
            ids = [prompts[index].ids.tolist() for index in run]
            requests = choice.settings.requests(ids, tokenizer, extra_end_tokens=turn_ends)
            for place, own in enumerate(ids):
                grammar = self._constraints.grammar(choice.options, own, opens_turn=first.opens_turn)
                if grammar is not None:
                    for request in requests[place * count : (place + 1) * count]:
                        request.constrain(grammar)
                if prompts[run[place]].images and self._decoder.reading:
                    self._decoder.reading.vision.check(requests[place * count])
                self._batch.check(requests[place * count], len(own))
        return requests

    def _named_requests(self, run: Sequence[int]) -> list[_core.RequestSpec]:
        """A run that fails is halved, until the first prompt at fault is alone and can be named."""
        if len(run) == 1:
            with self._batch.naming(run[0]):
                return self._requests(run)
        with contextlib.suppress(Error):
            return self._requests(run)
        return self._named_requests(run[: len(run) // 2]) + self._named_requests(run[len(run) // 2 :])

    def _make_requests(self) -> None:
        batch, counts = self._batch, [choice.settings.sequences for choice in self._choices]
        streams = random_streams(self._shared.get("seed", self._decoder.defaults.get("seed")), counts)
        batch.requests = [[] for _ in counts]
        for run in self._runs():
            requests = iter(self._named_requests(run))
            for index in run:
                seed, first_draw = (self._own_seeds[index], 0) if index in self._own_seeds else streams[index]
                batch.requests[index] = [next(requests) for _ in range(counts[index])]
                for draw, request in enumerate(batch.requests[index], first_draw):
                    request.seed, request.draw = seed, draw

    def _speller(self, index: int) -> Speller:
        prompt = self._batch.prompts[index]
        splits = self._choices[index].splits_reasoning(prompt)
        parser = self._constraints.reply_format.parser(prompt.ids, ToolUse()) if splits else None
        return parser or self._decoder.reader.text_stream(prompt)

    def results(self) -> Any:
        self._make_requests()
        spellers = [[self._speller(index) for _ in own] for index, own in enumerate(self._batch.requests)]

        def result(index: int, outcomes: list[_core.Progress]) -> Completion | list[Completion]:
            settings = self._choices[index].settings
            found = [completion(outcome, spellers[index].pop(), settings) for outcome in outcomes]
            return found if settings.sequences > 1 else found[0]

        return self._batch.run("Generating", result)

    def stream(self) -> Stream:
        prompts = self._batch.prompts
        if len(prompts) != 1:
            raise InputError(f"stream follows one prompt, and got a list of {len(prompts)}; use generate")
        settings = self._choices[0].settings
        if settings.sequences > 1:
            raise InputError(f"num_return_sequences={settings.sequences} cannot be streamed; use generate")
        self._make_requests()
        speller = self._speller(0)
        ((ticket,),) = self._batch.waves()
        return Stream(self._decoder.engine, ticket, speller, settings)
