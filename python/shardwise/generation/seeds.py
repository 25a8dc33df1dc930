"""Which random draws each prompt of a call gets."""

import itertools
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from shardwise._util import arguments
from shardwise.errors import InputError


def read_seed(name: str, value: Any) -> int:
    """None stands for a random seed."""
    return secrets.randbits(64) if value is None else arguments.integer(name, value, bits=65) % (1 << 64)


def random_streams(seed: Any, counts: Sequence[int]) -> list[tuple[int, int]]:
    """The seed and the first draw of each prompt, given how many completions each has.

    Prompts that share a seed count their draws on from the one before.
    """
    seed = arguments.plain(seed)
    if not isinstance(seed, Iterable) or isinstance(seed, str | bytes):
        shared = read_seed("seed", seed)
        return [(shared, first) for first in itertools.accumulate(counts, initial=0)][:-1]
    seeds = list(itertools.islice(seed, len(counts) + 1))
    if len(seeds) != len(counts):
        held = len(seed) if isinstance(seed, Sequence) else len(seeds) if len(seeds) < len(counts) else "too many"
        raise InputError(f"seed holds {held} seeds for {len(counts)} prompts; give one for each, or one number")
    return [(read_seed(f"seed[{index}]", value), 0) for index, value in enumerate(seeds)]
