"""Qwen4's embeddings of hashed n-grams. The config's seed decides the hashes."""

import itertools
import math
from collections.abc import Iterator

from shardwise._core import NgramSpec
from shardwise.families.blocks import changed
from shardwise.families.config import ConfigReader
from shardwise.families.family import Module, Modules

_WORD = 2**64
_GOLDEN = 0x9E3779B97F4A7C15  # This and the two in `_scrambled` are SplitMix64's.
_LAYER_SEEDS_APART = 10007
_MOST_ROWS = 2**30
_MOST_HEADS = 64


def _scrambled(state: int) -> int:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ state >> shift) * factor % _WORD
    return state


def _multipliers(seed: int, count: int, vocabulary: int) -> list[int]:
    """Odd numbers whose products with token ids fit 63 bits."""
    choices = (2**63 - 1) // vocabulary // 2
    return [1 + 2 * (_scrambled((seed + _GOLDEN * step) % _WORD) % choices) for step in range(2, count + 2)]


def _primes_from(least: int) -> Iterator[int]:
    numbers = itertools.count(max(least, 2))
    return (number for number in numbers if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)))


def by_layer(config: ConfigReader) -> dict[int, NgramSpec]:
    """Every head of every layer has a part of the table whose size is a prime of its own."""
    longest, each, width = map(config.size, ("ngram_size", "heads_per_ngram", "ple_embed_dim"))
    multiple, taps = map(config.size, ("make_ngram_vocab_size_divisible_by", "ple_conv_kernel_size"))
    heads, least, seed = (longest - 1) * each, config.ngram_vocab_size_base, config.seed
    if not config.get("ple_layer_ids"):
        return {}
    if heads > _MOST_HEADS:
        raise config.refusal("heads_per_ngram", each, f"n-grams of all lengths may have {_MOST_HEADS} heads")
    if not 0 < least * heads < _MOST_ROWS:
        raise config.refusal("ngram_vocab_size_base", least, f"all {heads} heads together may have {_MOST_ROWS} rows")
    end = config.eos_token_id
    primes, specs = _primes_from(least), {}
    for index, number in enumerate(config.ple_layer_ids):
        sizes = list(itertools.islice(primes, heads))
        specs[number - 1] = changed(
            NgramSpec(),
            multipliers=_multipliers(seed + _LAYER_SEEDS_APART * index, longest, config.size("vocab_size")),
            sizes=sizes,
            table_rows=-(-sum(sizes) // multiple) * multiple,
            head_dim=width // heads,
            separator=end[0] if isinstance(end, list) else end,
            taps=taps,
        )
    return specs


def stored_hashes(spec: NgramSpec) -> dict[str, list[int]]:
    """What files repeat of a layer's spec, by names as in MODULES."""
    return {
        f"{_EMBEDDING}layer_multipliers": spec.multipliers,
        f"{_EMBEDDING}ngram_heads_vocab_sizes": spec.sizes,
        f"{_EMBEDDING}ngram_heads_offsets": [0, *itertools.accumulate(spec.sizes[:-1])],
    }


_EMBEDDING = "layers.{}.ple.ple_embedding."
TABLE_PART = "ngram_embedding.shard_"  # In the name of each run of a table's rows, where files have cut it.

MODULES: Modules = {
    "ngram_table": Module(_EMBEDDING + "ngram_embedding", in_parts=_EMBEDDING + TABLE_PART + "{}.weight"),
    "ngram_key": "layers.{}.ple.key_proj",
    "ngram_value": "layers.{}.ple.value_proj",
    "ngram_key_norm": "layers.{}.ple.norm_key",
    "ngram_query_norm": "layers.{}.ple.norm_query",
    "ngram_conv_norm": "layers.{}.ple.norm_conv",
    "ngram_conv": Module("layers.{}.ple.conv1d", is_depthwise=True),
}
