"""Generation arguments, with transformers' names and meanings, as requests to the engine."""

import contextlib
import difflib
import secrets
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from shardwise import _core, arguments
from shardwise.errors import ArgumentError, InputError
from shardwise.text import Tokenizer, require_tokenizer


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. None switches off what the model's defaults switch on."""

    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int | None
    eos_token_id: int | Sequence[int] | None
    stop_strings: str | Sequence[str] | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    num_return_sequences: int | None
    seed: int | None
    logprobs: bool | None
    top_logprobs: int | None


_NAMES = tuple(Options.__annotations__)
_SAMPLING_ONLY = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
_MAX_SEQUENCES = 65536

# Entries of generation_config.json that change no token, and values at which the others do nothing.
_WITHOUT_EFFECT = frozenset(
    [
        "bos_token_id",
        "cache_config",
        "cache_implementation",
        "compile_config",
        "decoder_start_token_id",
        "disable_compile",
        "early_stopping",
        "length_penalty",
        "output_attentions",
        "output_hidden_states",
        "output_logits",
        "output_scores",
        "pad_token_id",
        "prefill_chunk_size",
        "return_dict_in_generate",
        "transformers_version",
        "use_cache",
    ]
)
_NEUTRAL_AT_ONE = frozenset(
    {"num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"}
)


def read_defaults(settings: Mapping[str, Any], spec: _core.ModelSpec) -> dict[str, Any]:
    """The options that a model's generation_config.json sets. Warns of those we lack."""
    defaults = {name: value for name, value in settings.items() if name in _NAMES and value is not None}
    if "eos_token_id" in defaults:  # An id that the model lacks can never be sampled.
        defaults["eos_token_id"] = [i for i in _end_tokens(defaults["eos_token_id"]) if 0 <= i < spec.vocabulary]
    lacking = [
        f"{name}={value!r}"
        for name, value in settings.items()
        if (value or (value is not None and name.endswith("_token_id")))
        and not (name in _NAMES or name in _WITHOUT_EFFECT or name.startswith("_"))
        and not (name in _NEUTRAL_AT_ONE and value == 1)
    ]
    if lacking:
        warnings.warn(f"shardwise ignores {', '.join(lacking)} in the model's generation settings", stacklevel=4)
    return defaults


def _end_tokens(value: Any) -> list[int]:
    value = arguments.plain(value)
    return arguments.integers("eos_token_id", value if isinstance(value, list | tuple | range) else [value])


def _advice(unknown: str) -> str:
    if unknown in _WITHOUT_EFFECT:
        return "it changes no token, so leave it out"
    close = difflib.get_close_matches(unknown, _NAMES, n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else f"the options are {', '.join(_NAMES)}"


@contextlib.contextmanager
def blaming_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[None]:
    """Says so when a value that is refused came from the model's files, and not from the caller."""
    try:
        yield
    except (ArgumentError, InputError) as error:
        name = str(error).partition("=")[0]
        if name not in defaults or name in given:
            raise
        raise type(error)(f"{error} (the model's generation settings hold this value; pass {name} yourself)") from None


class Settings:
    """A call's options on top of the model's defaults."""

    def __init__(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        for name in given.keys() - _NAMES:
            raise ArgumentError(f"{name} is not a generation option of shardwise; {_advice(name)}")
        # A caller's limit on the whole length must not lose to a default limit on new tokens.
        displaced = {name.replace("_length", "_new_tokens") for name in given}
        merged = {**{name: value for name, value in defaults.items() if name not in displaced}, **given}
        self._values = {name: value for name, value in merged.items() if value is not None}

        self.samples = arguments.flag("do_sample", self._values.get("do_sample", False))
        self.logprobs = arguments.flag("logprobs", self._values.get("logprobs", False))
        self.top_logprobs = self._integer("top_logprobs", 0)
        self.sequences = self._integer("num_return_sequences", 1)
        if not 1 <= self.sequences <= _MAX_SEQUENCES:
            raise InputError(f"num_return_sequences={self.sequences} is out of range; use 1 to {_MAX_SEQUENCES}")
        if self.sequences > 1 and not self.samples:
            raise InputError(f"num_return_sequences={self.sequences} would repeat one answer; add do_sample=True")
        unused = [name for name, neutral in _SAMPLING_ONLY.items() if given.get(name) not in (None, neutral)]
        if unused and not self.samples:
            warnings.warn(f"{', '.join(unused)} has no effect without do_sample=True", stacklevel=3)

    def _integer(self, name: str, default: int) -> int:
        return arguments.integer(name, self._values.get(name, default))

    def _real(self, name: str, default: float) -> float:
        return arguments.real(name, self._values.get(name, default))

    def requests(self, prompt: list[int], tokenizer: Tokenizer | None) -> list[_core.RequestSpec]:
        """One request for each completion of a prompt."""
        seed = secrets.randbits(64)
        if "seed" in self._values:
            seed = arguments.integer("seed", self._values["seed"], bits=65) % 2**64
        requests = [_core.RequestSpec() for _ in range(self.sequences)]
        for draw, request in enumerate(requests):
            request.prompt, request.seed, request.draw = prompt, seed, draw
            request.logprobs, request.top_logprobs = self.logprobs, self.top_logprobs
            self._set_lengths(request, len(prompt))
            self._set_stops(request, tokenizer)
            self._set_sampling(request.sampling)
        return requests

    def _set_lengths(self, request: _core.RequestSpec, prompt_length: int) -> None:
        if "max_new_tokens" in self._values:
            request.max_new_tokens = self._integer("max_new_tokens", 0)
        elif "max_length" in self._values:
            limit = self._integer("max_length", 0)
            if limit <= prompt_length:
                raise InputError(
                    f"max_length={limit} leaves no room after a prompt of {prompt_length} tokens; "
                    "raise it, or use max_new_tokens"
                )
            request.max_new_tokens = limit - prompt_length
        request.min_new_tokens = self._integer("min_new_tokens", max(0, self._integer("min_length", 0) - prompt_length))

    def _set_stops(self, request: _core.RequestSpec, tokenizer: Tokenizer | None) -> None:
        request.end_tokens = _end_tokens(self._values.get("eos_token_id", []))
        stops = self._values.get("stop_strings", [])
        stops = [arguments.text("stop_strings", s) for s in (stops if isinstance(stops, list | tuple) else [stops])]
        if stops:
            request.stop_at(stops, require_tokenizer(tokenizer, "stop_strings", "eos_token_id").token_table)

    def _set_sampling(self, sampling: _core.SamplingOptions) -> None:
        sampling.repetition_penalty = self._real("repetition_penalty", 1)
        if not self.samples:
            return
        temperature = self._real("temperature", 1)
        sampling.temperature = temperature
        if sampling.temperature == 0:
            raise InputError(f"temperature={temperature} cannot be sampled with; use do_sample=False for greedy text")
        sampling.top_k = self._integer("top_k", 0)
        sampling.top_p = self._real("top_p", 1)
        sampling.min_p = self._real("min_p", 0)
