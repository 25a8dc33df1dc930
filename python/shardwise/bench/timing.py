"""Times any engine's generate call in the same way."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardwise.errors import InputError

# Generates exactly this many greedy tokens for each prompt.
Generate = Callable[[list[list[int]], int], object]


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int
    new_tokens: int
    repeats: int


@dataclass(frozen=True)
class Timing:
    first_token_ms: float
    step_ms: float


def time_generation(generate: Generate, workload: Workload, vocabulary: int) -> Timing:
    """Medians after one warm-up, on fresh prompts. A step is what each token after the first adds to the call."""
    random = np.random.default_rng(0)

    def milliseconds(new_tokens: int) -> float:
        prompts = random.integers(vocabulary, size=(workload.batch, workload.prompt_tokens)).tolist()
        start = time.perf_counter()
        generate(prompts, new_tokens)
        return 1000 * (time.perf_counter() - start)

    milliseconds(workload.new_tokens)
    runs = [(milliseconds(1), milliseconds(workload.new_tokens)) for _ in range(workload.repeats)]
    first, whole = (statistics.median(times) for times in zip(*runs, strict=True))
    if whole <= first:
        raise InputError(f"{workload.new_tokens} new tokens are lost in the noise of the prompt's time; ask for more")
    return Timing(first, (whole - first) / (workload.new_tokens - 1))
