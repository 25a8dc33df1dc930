"""What the first call after loading takes, and what sampling adds to a step."""

import argparse
import time

from probes import step_milliseconds

from shardwise import devices
from shardwise.bench.engines.own import load_random
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    flags = parser.parse_args()
    _, spec = describe(make_config(*SHAPES[flags.shape]))
    with load_random(spec, devices.engine_options(device=flags.device), "float16") as model:
        start = time.perf_counter()
        model.generate(list(range(896)), max_new_tokens=2)
        print(f"The first call, with 896 tokens in and 2 out: {1000 * (time.perf_counter() - start):.0f} ms")
        greedy, sampled = step_milliseconds(model, spec.vocabulary, {}, {"do_sample": True, "top_k": 50, "top_p": 0.9})
        print(f"A greedy step: {greedy:.3f} ms; top_k=50 with top_p=0.9 adds {1000 * (sampled - greedy):.0f} us")


if __name__ == "__main__":
    main()
