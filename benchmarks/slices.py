"""One rank's slice alone on a GPU, and the step on several GPUs that it predicts."""

import argparse

from probes import step_milliseconds

from shardwise import _core, devices
from shardwise.bench.engines.own import load_random
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.cli import output
from shardwise.families import describe
from shardwise.families.blocks import Block, changed

# SGLang measured 3.7 to 5.9 us for a peer all-reduce of this size on 2 to 8 H100s with NVLink.
_EXCHANGE_MS = 0.0059


def slice_of(shape: str, ranks: int) -> _core.ModelSpec:
    """A whole model with the matrices of the largest rank."""
    _, spec = describe(make_config(*SHAPES[shape]))
    attention, mlp = spec.attentions[0], spec.mlps[0]
    for part, field in ((attention, "heads"), (attention, "kv_heads"), (mlp, "width"), (spec, "vocabulary")):
        setattr(part, field, -(-getattr(part, field) // ranks))
    first = spec.layers[0][0]
    layer: list[Block] = [attention, mlp]
    if isinstance(first, _core.ParallelSpec):
        layer = [changed(first, attention=attention, mlp=mlp)]
    spec.layers = [layer] * len(spec.layers)
    return spec


def exchanges(spec: _core.ModelSpec) -> int:
    """One for each block, and one each for the embedding, the logits and the token."""
    return sum(map(len, spec.layers)) + 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    table = output.new_table(["model"], ["ranks", "slice alone, ms", "predicted step, ms"])
    for shape in parser.parse_args().shapes:
        for ranks in (2, 4, 8):
            spec = slice_of(shape, ranks)
            with load_random(spec, devices.engine_options(device="cuda:0"), "float16") as model:
                (step,) = step_milliseconds(model, spec.vocabulary, {})
            table.add_row(shape, str(ranks), f"{step:.3f}", f"{step + exchanges(spec) * _EXCHANGE_MS:.3f}")
    output.show("float16, batch 1. The last column is a prediction, not a measurement.", table)


if __name__ == "__main__":
    main()
