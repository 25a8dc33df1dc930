"""Output tokens a second from a full queue, for a shape with random weights on a GPU."""

import argparse
import time

import numpy as np

from shardwise import devices
from shardwise.bench.engines.own import load_random
from shardwise.bench.formats import FORMATS, set_format
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe
from shardwise.model import Model

_PAGE_TOKENS = 64
_CASES = [(128, 128), (1000, 1000), (2048, 128)]


def open_shape(shape: str, dtype: str, quantize: str | None, kv_cache_dtype: str | None) -> Model:
    family, spec = describe(make_config(*SHAPES[shape]))
    set_format(family, spec, quantize)
    options = devices.engine_options(device="cuda:0", kv_cache_dtype=kv_cache_dtype)
    return load_random(spec, options, dtype)


def rate(model: Model, requests: int, prompt_tokens: int, new_tokens: int) -> float:
    """From the call to its return, so the first prompts and the last few tokens count too."""
    prompts = np.random.default_rng(0).integers(1000, 10_000, (requests, prompt_tokens)).tolist()
    start = time.perf_counter()
    results = model.generate(prompts, max_new_tokens=new_tokens)
    return sum(len(out.token_ids) for out in results) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--quantize", choices=FORMATS)
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--case", nargs=2, type=int, action="append", metavar=("IN", "OUT"), help="may be repeated")
    parser.add_argument("--requests", type=int, help="Default: as many as the KV cache holds at once, up to 2,048")
    flags = parser.parse_args()
    with open_shape(flags.shape, flags.dtype, flags.quantize, flags.kv_cache_dtype) as model:
        rate(model, 64, 128, 2)
        for prompt_tokens, new_tokens in flags.case or _CASES:
            pages = -(-(prompt_tokens + new_tokens) // _PAGE_TOKENS)
            requests = flags.requests or min(model._engine.stats().page_capacity // pages, 2048)
            measured = rate(model, requests, prompt_tokens, new_tokens)
            print(
                f"{prompt_tokens} in, {new_tokens} out, {requests} requests: {measured:,.0f} tokens a second",
                flush=True,
            )


if __name__ == "__main__":
    main()
