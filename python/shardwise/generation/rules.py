"""The options that ban, bias or force tokens, as the engine's rules."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from shardwise import _core
from shardwise._util import arguments
from shardwise.errors import InputError
from shardwise.generation.options import token_ids

_NAMES = frozenset(
    {
        "sequence_bias",
        "bad_words_ids",
        "no_repeat_ngram_size",
        "suppress_tokens",
        "begin_suppress_tokens",
        "forced_bos_token_id",
        "forced_eos_token_id",
    }
)


def _entries(name: str, value: Any, wanted: str) -> list[Any]:
    value = arguments.plain(value)
    if not isinstance(value, list | tuple):
        raise arguments.wrong_type(name, value, wanted)
    return list(value)


class _Reader:
    def __init__(self, values: Mapping[str, Any], vocabulary: int) -> None:
        self._values = values
        self._vocabulary = vocabulary

    def _checked(self, name: str, ids: list[int]) -> list[int]:
        if not ids or not 0 <= min(ids) <= max(ids) < self._vocabulary:
            raise InputError(
                f"{name}={reprlib.repr(self._values[name])} holds {reprlib.repr(ids)}; "
                f"give one or more ids from 0 to {self._vocabulary - 1}"
            )
        return ids

    def _word(self, name: str, index: int, value: Any) -> tuple[int, ...]:
        return tuple(self._checked(name, arguments.integers(f"{name}[{index}]", value)))

    def suppressed(self, name: str) -> list[int]:
        """As in transformers, an id that the model lacks is suppressed already."""
        return [token for token in token_ids(name, self._values.get(name, [])) if 0 <= token < self._vocabulary]

    def forced(self, name: str) -> list[int]:
        ids = self._checked(name, token_ids(name, self._values[name])) if name in self._values else []
        return list(set(ids) - set(self.suppressed("suppress_tokens"))) or ids

    def bad_words(self) -> list[tuple[int, ...]]:
        words = _entries("bad_words_ids", self._values.get("bad_words_ids", []), "a list of lists of ids")
        return [self._word("bad_words_ids", index, word) for index, word in enumerate(words)]

    def biases(self) -> dict[tuple[int, ...], float]:
        """Of two biases for one sequence the last counts, as in transformers."""
        value, wanted = self._values.get("sequence_bias", []), "pairs of ids and a bias, such as [[[5, 9], -2.0]]"
        pairs = list(value.items()) if isinstance(value, Mapping) else _entries("sequence_bias", value, wanted)
        biases = {}
        for index, pair in enumerate(pairs):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise arguments.wrong_type("sequence_bias", value, wanted)
            bias = arguments.real(f"sequence_bias[{index}][1]", pair[1])
            if math.isnan(bias):
                raise InputError(f"sequence_bias={reprlib.repr(value)} holds NaN; give a number, or -inf for a ban")
            biases[self._word("sequence_bias", index, pair[0])] = bias
        return biases


def read_rules(values: Mapping[str, Any], end_tokens: Sequence[int], vocabulary: int) -> "_core.TokenRules | None":
    if _NAMES.isdisjoint(values):
        return None
    reader = _Reader(values, vocabulary)
    ngram = arguments.integer("no_repeat_ngram_size", values.get("no_repeat_ngram_size", 0))
    if ngram < 0:
        raise InputError(f"no_repeat_ngram_size={ngram} is negative; use 0 to allow every repetition")
    lone_ends = {(token,) for token in end_tokens}  # transformers never takes those for bad words.
    bans = dict.fromkeys((word for word in reader.bad_words() if word not in lone_ends), -math.inf)
    return _core.TokenRules(
        sequence_bias=list((reader.biases() | bans).items()),
        no_repeat_ngram_size=ngram,
        suppressed=reader.suppressed("suppress_tokens"),
        begin_suppressed=reader.suppressed("begin_suppress_tokens"),
        forced_first=reader.forced("forced_bos_token_id"),
        forced_last=reader.forced("forced_eos_token_id"),
    )
