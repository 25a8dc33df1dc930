"""Times any engines' generate calls in the same way."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.errors import InputError

# Returns exactly this many greedy tokens for each prompt.
Generate = Callable[[list[list[int]], int], list[list[int]]]

_REST_SECONDS = 0.05  # For the last engine's threads to stop spinning.


@dataclass(frozen=True)
class Workload:
    batch: int
    prompt_tokens: int
    new_tokens: int
    repeats: int


@dataclass(frozen=True)
class Milliseconds:
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, times: Sequence[float]) -> "Milliseconds":
        return cls(statistics.median(times), min(times), max(times))


@dataclass(frozen=True)
class Timing:
    first_token: Milliseconds
    step: Milliseconds | None  # None for a single new token.


def _timing(firsts: Sequence[float], wholes: Sequence[float], new_tokens: int) -> Timing:
    first = Milliseconds.of(firsts)
    if not wholes:
        return Timing(first, None)
    step = Milliseconds.of([(whole - first.median) / (new_tokens - 1) for whole in wholes])
    if step.median <= 0:
        raise InputError(f"{new_tokens} new tokens are lost in the noise of the prompt's time; ask for more")
    return Timing(first, step)


def time_in_turns(
    engines: Sequence[Generate], workload: Workload, vocabulary: int, each_round: Callable[[], None] = lambda: None
) -> list[Timing]:
    """After a warm-up, on fresh prompts. A step is what each token after the first adds to the call.

    The engines take turns, so that a machine whose speed drifts slows them all.
    """
    random = np.random.default_rng(0)

    def milliseconds(generate: Generate, new_tokens: int) -> float:
        prompts = random.integers(vocabulary, size=(workload.batch, workload.prompt_tokens)).tolist()
        start = time.perf_counter()
        generate(prompts, new_tokens)
        return 1000 * (time.perf_counter() - start)

    for generate in engines:
        milliseconds(generate, workload.new_tokens)
    runs: list[tuple[list[float], list[float]]] = [([], []) for _ in engines]
    for _ in range(workload.repeats):
        each_round()
        for generate, (firsts, wholes) in zip(engines, runs, strict=True):
            time.sleep(_REST_SECONDS * (len(engines) > 1))
            if workload.new_tokens > 1:
                wholes.append(milliseconds(generate, workload.new_tokens))
            firsts.append(milliseconds(generate, 1))
    return [_timing(firsts, wholes, workload.new_tokens) for firsts, wholes in runs]
