"""What LoRA adapters add to a decode step and to prefill, product by product, on random weights of a real shape.

One engine serves every variant, so each adapted step launches the adapters' kernels for every product. "empty" has an
adapter without factors, and so shows what the launches alone cost.
"""

import argparse
import itertools
import statistics
import time

import numpy as np

from shardwise import _core, devices
from shardwise.bench.formats import FORMATS, set_format
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.checkpoints.random_codes import random_codes
from shardwise.families import describe
from shardwise.generation.adapters import adapter_number

PRODUCTS = {"qkv": ["query", "key", "value"], "out": ["attention_out"], "up": ["gate", "up"], "down": ["down"]}
ROLES = {"empty": [], **PRODUCTS, "all": list(itertools.chain(*PRODUCTS.values()))}
VARIANTS = [*ROLES, "one", "half"]  # "one" gives all requests one adapter, and "half" leaves every other without.

Adapters = list[str | None]


def adapters_of(variant: str, count: int) -> Adapters:
    """Those that the requests take in turn."""
    if variant == "one":
        return ["all0"]
    if variant == "half":
        return [name for adapter in adapters_of("all", count) for name in (adapter, None)]
    return [f"{variant}{number}" for number in range(count)]


class Bench:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags, self._random = flags, np.random.default_rng(0)
        family, self._spec = describe(make_config(*SHAPES[flags.shape]))
        set_format(family, self._spec, flags.quantize)
        codes, layers = random_codes(self._spec), range(len(self._spec.layers))
        self._spec.adapters = [
            _core.AdapterSpec(
                f"{variant}{number}",
                {f"layers.{layer}.{role}": _core.LowRankSpec(flags.rank, 1) for layer in layers for role in roles},
            )
            for variant, roles in ROLES.items()
            for number in range(flags.adapters)
        ]
        placed = {"device": flags.device, "tp": flags.tp, "threads": flags.threads}
        options = devices.engine_options(**placed, reproducible=flags.reproducible)
        options.devices.dtype = devices.parse_dtype(flags.dtype)
        self.engine = _core.Engine(self._spec, random_tensors(self._spec, options.devices.dtype) | codes, options)

    def measure(self, adapters: Adapters, batch: int) -> tuple[float, float]:
        """Microseconds for a prompt's token, and milliseconds for a decode step of the whole batch."""
        requests = [_core.RequestSpec() for _ in range(batch)]
        for request, adapter in zip(requests, itertools.cycle(adapters)):
            request.prompt = self._random.integers(self._spec.vocabulary, size=self._flags.context).tolist()
            request.max_new_tokens, request.adapter = self._flags.steps, adapter_number(self._spec, adapter)
        start = time.perf_counter()
        tickets = self.engine.submit(requests)
        tickets[-1].next()
        prefill = 1e6 * (time.perf_counter() - start) / (batch * self._flags.context)
        arrivals = [(time.perf_counter(), 0)]
        while (progress := tickets[0].next()).finish == _core.Finish.RUNNING:
            arrivals.append((time.perf_counter(), len(progress.tokens)))
        for ticket in tickets[1:]:
            ticket.result()
        gaps = [(now - before) / tokens for (before, _), (now, tokens) in itertools.pairwise(arrivals[1:])]
        return prefill, 1000 * statistics.median(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--quantize", choices=FORMATS)
    parser.add_argument("--reproducible", action="store_true")
    parser.add_argument("--tp", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch", type=int, nargs="+", default=[64])
    parser.add_argument("--context", type=int, default=256, help="Tokens of each prompt")
    parser.add_argument("--steps", type=int, default=48, help="New tokens of each request")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    flags = parser.parse_args()

    bench = Bench(flags)
    for batch in flags.batch:
        bench.measure(adapters_of("all", flags.adapters), batch)  # The workspace grows, and kernels load.
        bench.measure([None], batch)
        base = bench.measure([None], batch)
        for variant in ["base", *flags.variants]:
            prefill, step = base if variant == "base" else bench.measure(adapters_of(variant, flags.adapters), batch)
            print(
                f"batch {batch:3} {variant:6} prefill {prefill:8.2f} us a token ({prefill / base[0] - 1:+6.1%}), "
                f"step {step:8.3f} ms ({step / base[1] - 1:+6.1%})",
                flush=True,
            )
    bench.engine.close()


if __name__ == "__main__":
    main()
