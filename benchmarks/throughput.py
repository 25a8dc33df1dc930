"""Output tokens a second from a full queue, for a shape with random weights on a GPU."""

import argparse
import json
import time

import numpy as np

from shardwise import _core, devices
from shardwise.bench.engines.own import load_random
from shardwise.bench.formats import FORMATS, set_format
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe
from shardwise.model import Model

_PAGE_TOKENS = 64
_LEAST_REQUESTS = 256  # The scheduler starts so many even if the cache cannot hold all to their ends.
_MOST_REQUESTS = 2048
_CASES = [(128, 128), (1000, 1000), (2048, 128)]


def open_shape(shape: str, dtype: str, quantize: str | None, kv_cache_dtype: str | None) -> Model:
    family, spec = describe(make_config(*SHAPES[shape]))
    set_format(family, spec, quantize)
    options = devices.engine_options(device="cuda:0", kv_cache_dtype=kv_cache_dtype)
    return load_random(spec, options, dtype)


def steady_rate(model: Model, prompt_tokens: int, new_tokens: int) -> tuple[float, int]:
    """From the first request's end to that of the one which takes its place in the cache, and the requests between.

    Requests of equal length come and go in waves, of which that is a whole one. The queue stays full meanwhile.
    """
    pages = -(-(prompt_tokens + new_tokens) // _PAGE_TOKENS)
    wave = min(max(model._engine.stats().page_capacity // pages, _LEAST_REQUESTS), _MOST_REQUESTS)
    requests = [_core.RequestSpec() for _ in range(3 * wave)]
    prompts = np.random.default_rng(0).integers(1000, 10_000, (len(requests), prompt_tokens))
    for request, prompt in zip(requests, prompts.tolist(), strict=True):
        request.prompt, request.max_new_tokens = prompt, new_tokens
    tickets = model._engine.submit(requests)
    tickets[0].result()
    start = time.perf_counter()
    tickets[wave].result()
    seconds = time.perf_counter() - start
    for ticket in tickets:
        ticket.cancel()
    return wave * new_tokens / seconds, wave


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--quantize", choices=FORMATS)
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--case", nargs=2, type=int, action="append", metavar=("IN", "OUT"), help="may be repeated")
    parser.add_argument("--json", action="store_true", help="a line for each case, as chart.py reads them")
    flags = parser.parse_args()
    with open_shape(flags.shape, flags.dtype, flags.quantize, flags.kv_cache_dtype) as model:
        for prompt_tokens, new_tokens in flags.case or _CASES:
            rate, wave = steady_rate(model, prompt_tokens, new_tokens)
            case = f"{prompt_tokens:,} in, {new_tokens:,} out"
            row = {"engine": f"shardwise, {flags.quantize or flags.dtype}", "case": case, "tokens_per_second": rate}
            text = f"{case}: {rate:,.0f} tokens a second over {wave} requests"
            print(json.dumps(row) if flags.json else text, flush=True)


if __name__ == "__main__":
    main()
