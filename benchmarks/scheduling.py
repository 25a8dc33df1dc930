"""A bound on what running sequences cost the scheduler's thread: the step of a model with next to no work."""

import argparse
import statistics

from probes import step_seconds

from shardwise import _core, devices
from shardwise.bench.engines.own import load_random
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe
from shardwise.families.blocks import changed, mlp

_NEW_TOKENS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sequences", type=int, nargs="+", default=[256, 2048, 8192])
    flags = parser.parse_args()
    _, spec = describe(make_config(*SHAPES["llama-3.2-1b"]))
    spec.hidden = spec.embedding = spec.vocabulary = 16
    spec.layers = [[changed(spec.attentions[0], heads=1, kv_heads=1), mlp(16, _core.Activation.RELU)]]
    options = devices.engine_options(device=flags.device)
    options.max_batched_tokens = max(flags.sequences)
    with load_random(spec, options, "float16") as model:
        for count in flags.sequences:
            step = statistics.median(step_seconds(model, count, 1, _NEW_TOKENS) for _ in range(3))
            print(f"{count:,} sequences: {1e3 * step:.2f} ms a step, {1e9 * step / count:.0f} ns each")


if __name__ == "__main__":
    main()
