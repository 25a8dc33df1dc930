"""What speculative decoding costs when it gains nothing, on random weights of real shapes.

rounds:   a round of drafting and checking, by the number of drafts
adaptive: whole requests with the default draft length, which should back off
load:     throughput with many requests at once

Each ratio is a time over that of the same model, loaded without a drafter.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardwise import _core, devices
from shardwise.bench.drafters import HEAD_SHAPES, Drafting
from shardwise.bench.formats import FORMATS, set_format
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.checkpoints.random_codes import random_codes
from shardwise.families import describe
from shardwise.speculation import Target

MODES = ["rounds", "adaptive", "load"]
ADAPTIVE = -1  # As a request's fixed_drafts.
POLL_SECONDS = 0.0003
WARM_ROUNDS = 4
WINDOWS = 3
MOST_NEW_TOKENS = 4096


@dataclass(frozen=True)
class Case:
    mode: str
    batch: int
    temperature: float
    drafts: int = 0


@dataclass(frozen=True)
class Cost:
    milliseconds: float  # Of a round, or of each token of a request.
    drafted: float  # For each pass over a request.
    accepted: float


class Bench:
    """One load of the model, which serves every batch and draft length."""

    def __init__(self, flags: argparse.Namespace, drafter: str | None) -> None:
        self.flags, self.random = flags, np.random.default_rng(0)
        config = make_config(*SHAPES[flags.shape])
        family, self.spec = describe(config)
        set_format(family, self.spec, flags.quantize)
        options = devices.engine_options(device=flags.device, tp=flags.tp, threads=flags.threads)
        options.devices.dtype = devices.parse_dtype(flags.dtype)
        tensors = random_tensors(self.spec, options.devices.dtype) | random_codes(self.spec)
        if drafter:
            target = Target(flags.shape, family, self.spec, config, self.spec.quantization, None, None)
            tensors, _ = Drafting(drafter, target).attach(options, self.spec, tensors)
        self.engine = _core.Engine(self.spec, tensors, options)

    def requests(self, case: Case, new_tokens: int) -> list[_core.RequestSpec]:
        requests = [_core.RequestSpec() for _ in range(case.batch)]
        for seed, request in enumerate(requests):
            request.prompt = self.random.integers(self.spec.vocabulary, size=self.flags.context).tolist()
            request.max_new_tokens, request.fixed_drafts = new_tokens, case.drafts
            request.sampling.temperature, request.seed = case.temperature, seed
        return requests

    def after(self, steps: int) -> tuple[float, _core.SchedulerStats]:
        """The time and the engine's counts, once that many more steps have run."""
        wanted = self.engine.stats().steps + steps
        while (stats := self.engine.stats()).steps < wanted:
            if not stats.running and not stats.waiting:
                raise SystemExit("the requests ended before the measurement did; ask for fewer --rounds")
            time.sleep(POLL_SECONDS)
        return time.perf_counter(), stats

    def rounds(self, case: Case, window: int) -> Cost:
        """The median of a few windows of steps, which begin once every prompt has been read."""
        tickets = self.engine.submit(self.requests(case, min(MOST_NEW_TOKENS, self.spec.context - self.flags.context)))
        for ticket in tickets:
            while not ticket.take().tokens:
                time.sleep(POLL_SECONDS)
        marks = [self.after(WARM_ROUNDS), *(self.after(window) for _ in range(WINDOWS))]
        for ticket in tickets:
            ticket.cancel()
        for ticket in tickets:
            ticket.result()
        first, last = marks[0][1], marks[-1][1]
        if last.running != case.batch:
            raise SystemExit(f"only {last.running} requests ran at once; ask for a smaller --batch or --context")
        seconds, steps = np.diff([(now, stats.steps) for now, stats in marks], axis=0).T
        passes = case.batch * (last.steps - first.steps)
        drafted, accepted = last.drafted_tokens - first.drafted_tokens, last.accepted_tokens - first.accepted_tokens
        return Cost(1000 * statistics.median(seconds / steps), drafted / passes, accepted / passes)

    def whole_requests(self, case: Case) -> Cost:
        """Prompts are included, since a drafter reads them too."""
        requests = self.requests(case, self.flags.new_tokens)
        start = time.perf_counter()
        results = [ticket.result() for ticket in self.engine.submit(requests)]
        milliseconds = 1000 * (time.perf_counter() - start) / self.flags.new_tokens
        drafted, accepted = sum(each.drafted_tokens for each in results), sum(each.accepted_tokens for each in results)
        passes = case.batch * self.flags.new_tokens - accepted
        return Cost(milliseconds, drafted / passes, accepted / passes)

    def most_drafts(self) -> int:
        """The longest draft that the engine grants, of those asked for. Finding out also warms it up."""
        return round(self.rounds(Case("rounds", 1, 0, max(self.flags.drafts)), window=2).drafted)

    def measure(self, case: Case) -> Cost:
        if case.mode == "rounds":
            return self.rounds(case, self.flags.rounds)
        return min((self.whole_requests(case) for _ in range(self.flags.repeats)), key=lambda cost: cost.milliseconds)


def temperature_for(drafter: str, flags: argparse.Namespace) -> float:
    """Greedy random weights repeat themselves, which lookup would guess. Other drafters share the sampler's noise."""
    return float(drafter == "lookup") if flags.temperature is None else float(flags.temperature)


def cases(flags: argparse.Namespace, temperature: float, most_drafts: int | None) -> Iterator[Case]:
    """`most_drafts` is None without a drafter."""
    for mode in flags.mode:
        if most_drafts is None:
            lengths = [0]
        else:
            lengths = [length for length in flags.drafts if length <= most_drafts] if mode == "rounds" else [ADAPTIVE]
        for batch in [flags.requests] if mode == "load" else flags.batch:
            yield from (Case(mode, batch, temperature, length) for length in lengths)


def show(drafter: str, case: Case, cost: Cost, plain: Cost) -> None:
    length = "auto" if case.drafts == ADAPTIVE else case.drafts
    print(
        f"{drafter:14}{case.mode:9}{case.temperature:5g}{case.batch:6}{length:>7}{cost.milliseconds:10.3f}"
        f"{cost.milliseconds / plain.milliseconds:7.3f}{1000 * case.batch / cost.milliseconds:10,.0f}"
        f"{cost.drafted:9.2f}{cost.accepted:9.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES, metavar="SHAPE", help="one of shardwise bench's, such as llama-3-8b")
    parser.add_argument(
        "drafters",
        nargs="+",
        choices=["lookup", "mtp", *HEAD_SHAPES, *SHAPES],
        metavar="DRAFTER",
        help=f"lookup, mtp, {', '.join(HEAD_SHAPES)}, or a model's shape. Each costs a load",
    )
    parser.add_argument("--mode", nargs="+", choices=MODES, default=["rounds"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--drafts", nargs="+", type=int, default=[0, 1, 3, 7, 15], help="as far as a drafter goes")
    parser.add_argument("--context", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--rounds", type=int, default=16, help=f"in each of {WINDOWS} windows")
    parser.add_argument("--new-tokens", type=int, default=128, help="of a whole request")
    parser.add_argument("--requests", type=int, default=1024, help="at full load")
    parser.add_argument("--repeats", type=int, default=1, help="of whole requests; the best counts")
    parser.add_argument("--temperature", type=float, help="by default 1 for lookup and else 0, so that drafts fail")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quantize", choices=FORMATS)
    parser.add_argument("--device")
    parser.add_argument("--tp", type=int)
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()

    print(f"{flags.shape}, {flags.quantize or flags.dtype}, prompts of {flags.context} tokens")
    print("drafter       mode     temp. batch drafts        ms  ratio  tokens/s  drafted accepted")
    plain: dict[Case, Cost] = {}
    for drafter in (None, *flags.drafters):
        bench = Bench(flags, drafter)
        most_drafts = bench.most_drafts()
        for temperature in sorted(
            {temperature_for(each, flags) for each in ([drafter] if drafter else flags.drafters)}
        ):
            for case in cases(flags, temperature, most_drafts if drafter else None):
                cost = bench.measure(case)
                show(drafter or "none", case, cost, plain.setdefault(Case(case.mode, case.batch, temperature), cost))
        bench.engine.close()


if __name__ == "__main__":
    main()
