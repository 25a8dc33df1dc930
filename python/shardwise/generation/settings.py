"""A call's options on top of the model's defaults, as requests to the engine."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwise import _core
from shardwise._util import arguments
from shardwise.errors import InputError
from shardwise.generation.adapters import adapter_number
from shardwise.generation.options import NAMES, refuse_if_in_effect, require_known, token_ids
from shardwise.generation.rules import read_rules
from shardwise.generation.seeds import random_streams
from shardwise.text import Tokenizer, require_tokenizer

_SAMPLING_ONLY = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
_MAX_SEQUENCES = 65536


class Settings:
    def __init__(self, defaults: Mapping[str, Any], given: Mapping[str, Any], spec: _core.ModelSpec) -> None:
        for name in given:
            require_known(name)
        # A caller's limit on the whole length must not lose to a default limit on new tokens.
        displaced = {name.replace("_length", "_new_tokens") for name in given}
        merged = {**{name: value for name, value in defaults.items() if name not in displaced}, **given}
        self._values = {name: value for name, value in merged.items() if value is not None}

        self.samples = arguments.flag("do_sample", self._values.get("do_sample", False))
        for name in sorted(self._values.keys() - NAMES):
            refuse_if_in_effect(name, self._values[name], samples=self.samples, given=name in given)
        self.logprobs = arguments.flag("logprobs", self._values.get("logprobs", False))
        self.top_logprobs = self._integer("top_logprobs", 0)
        self.sequences = self._integer("num_return_sequences", 1)
        if not 1 <= self.sequences <= _MAX_SEQUENCES:
            raise InputError(f"num_return_sequences={self.sequences} is out of range; use 1 to {_MAX_SEQUENCES}")
        if self.sequences > 1 and not self.samples:
            raise InputError(f"num_return_sequences={self.sequences} would repeat one answer; add do_sample=True")
        unused = [name for name, neutral in _SAMPLING_ONLY.items() if given.get(name) not in (None, neutral)]
        if unused and not self.samples:
            arguments.warn(f"{', '.join(unused)} has no effect without do_sample=True")

        self._end_tokens = token_ids("eos_token_id", self._values.get("eos_token_id", []))
        self._caller_chose_end = "eos_token_id" in given
        self._vocabulary = spec.vocabulary
        self._adapter = adapter_number(spec, self._values.get("adapter"))

    def _integer(self, name: str, default: int) -> int:
        return arguments.integer(name, self._values.get(name, default))

    def _real(self, name: str, default: float) -> float:
        return arguments.real(name, self._values.get(name, default))

    def requests(
        self,
        prompts: Sequence[list[int]],
        tokenizer: Tokenizer | None,
        *,
        extra_end_tokens: Sequence[int] = (),
        count: int | None = None,
    ) -> list[_core.RequestSpec]:
        """`count` requests for each prompt in turn, by default `num_return_sequences`.

        `extra_end_tokens` join the model's, unless the caller has chosen the end tokens.
        """
        count = self.sequences if count is None else count
        extra = [] if self._caller_chose_end else [token for token in extra_end_tokens if token < self._vocabulary]
        end_tokens = list(dict.fromkeys([*self._end_tokens, *extra]))
        rules = read_rules(self._values, end_tokens, self._vocabulary)
        sampling, stops = self._sampling(), self._stop_strings()
        table = require_tokenizer(tokenizer, "stop_strings", "eos_token_id").token_table if stops else None
        requests = []
        streams = random_streams(self._values.get("seed"), [count] * len(prompts))
        for prompt, (seed, first_draw) in zip(prompts, streams, strict=True):
            lengths = self._lengths(len(prompt))
            for draw in range(first_draw, first_draw + count):
                request = _core.RequestSpec()
                request.prompt, request.seed, request.draw = prompt, seed, draw
                request.max_new_tokens, request.min_new_tokens = lengths
                request.logprobs, request.top_logprobs = self.logprobs, self.top_logprobs
                request.end_tokens, request.sampling, request.adapter = end_tokens, sampling, self._adapter
                if table is not None:
                    request.stop_at(stops, table)
                if rules is not None:
                    request.follow(rules)
                requests.append(request)
        return requests

    def _lengths(self, prompt_length: int) -> tuple[int | None, int]:
        """The most and the fewest new tokens."""
        most = None
        if "max_new_tokens" in self._values:
            most = self._integer("max_new_tokens", 0)
        elif "max_length" in self._values:
            limit = self._integer("max_length", 0)
            if limit <= prompt_length:
                raise InputError(
                    f"max_length={limit} leaves no room after a prompt of {prompt_length} tokens; "
                    "raise it, or use max_new_tokens"
                )
            most = limit - prompt_length
        return most, self._integer("min_new_tokens", max(0, self._integer("min_length", 0) - prompt_length))

    def _stop_strings(self) -> list[str]:
        stops = self._values.get("stop_strings", [])
        return [arguments.text("stop_strings", s) for s in (stops if isinstance(stops, list | tuple) else [stops])]

    def _sampling(self) -> _core.SamplingOptions:
        sampling = _core.RequestSpec().sampling
        sampling.repetition_penalty = self._real("repetition_penalty", 1)
        if not self.samples:
            return sampling
        temperature = self._real("temperature", 1)
        sampling.temperature = temperature
        if sampling.temperature == 0:
            raise InputError(f"temperature={temperature} cannot be sampled with; use do_sample=False for greedy text")
        sampling.top_k = self._integer("top_k", 0)
        sampling.top_p = self._real("top_p", 1)
        sampling.min_p = self._real("min_p", 0)
        return sampling
