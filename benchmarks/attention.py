"""How fast decoding reads the KV cache, in a model that has real heads and next to no weights."""

import argparse
import statistics
import time

from shardwise import _core, devices
from shardwise.bench.ceilings import Gauge
from shardwise.bench.engines.own import load_random
from shardwise.bench.run import linear_weight_bytes
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe
from shardwise.model import Model

_STEPS = 64


def step_seconds(model: Model, tokens: int) -> float:
    stream = model.stream([1] * tokens, max_new_tokens=_STEPS + 1)
    early = len(next(stream).token_ids)
    start = time.perf_counter()
    for _ in stream:
        pass
    return (time.perf_counter() - start) / (_STEPS + 1 - early)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    _, spec = describe(make_config(*SHAPES[flags.shape]))
    spec.hidden = spec.embedding = spec.mlp = spec.vocabulary = 16
    spec.context, spec.layers = flags.tokens + _STEPS + 1, [_core.LayerSpec(spec.head_dim**-0.5)] * len(spec.layers)
    options = devices.engine_options(device="cpu")
    gauge, times = Gauge(options.devices, _core.host_cores()), []
    with load_random(spec, options, "float16") as model:
        for _ in range(flags.repeats):
            times.append(step_seconds(model, flags.tokens) - step_seconds(model, 1))
            gauge.sample()

    cache = 2 * 2 * len(spec.layers) * spec.kv_heads * spec.head_dim * flags.tokens
    rate, ceiling = cache / statistics.median(times), gauge.take().read_bytes_per_second
    weights = linear_weight_bytes(spec, options.devices.dtype)
    print(f"{cache / 1e6:.0f} MB of cache beside {weights / 1e6:.1f} MB of weights")
    print(f"{rate / 1e9:.1f} GB/s, {rate / ceiling:.0%} of the read ceiling of {ceiling / 1e9:.1f}")


if __name__ == "__main__":
    main()
