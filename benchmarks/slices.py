"""One rank's slice alone on a GPU, and the prefill and decode steps on several GPUs that it predicts.

The traffic and the links' speeds are those of shardwise.links. No exchange is taken to overlap with arithmetic.
"""

import argparse
import functools
from dataclasses import astuple, dataclass

from shardwise import _core, devices, links
from shardwise._util.extras import hide_torch
from shardwise.bench.engines.own import load_random, model_tokens
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Workload, time_in_turns
from shardwise.checkpoints.folder import make_config
from shardwise.cli import output
from shardwise.families import describe
from shardwise.families.blocks import Block, changed
from shardwise.links import Link


@dataclass(frozen=True)
class Times:
    """In milliseconds."""

    prefill: float
    step: float  # Of one request.
    batch_step: float

    def cells(self) -> list[str]:
        return [f"{time:.{digits}f}" for time, digits in zip(astuple(self), (1, 3, 3), strict=True)]


def tp_slice(whole: _core.ModelSpec, ranks: int) -> _core.ModelSpec:
    """A whole model with the matrices of the largest rank."""
    spec = whole.copy()
    attention, mlp = spec.attentions[0], spec.mlps[0]
    for part, field in ((attention, "heads"), (attention, "kv_heads"), (mlp, "width"), (spec, "vocabulary")):
        setattr(part, field, -(-getattr(part, field) // ranks))
    first = spec.layers[0][0]
    layer: list[Block] = [attention, mlp]
    if isinstance(first, _core.ParallelSpec):
        layer = [changed(first, attention=attention, mlp=mlp)]
    spec.layers = [layer] * len(spec.layers)
    return spec


def stage_slice(whole: _core.ModelSpec, stages: int) -> _core.ModelSpec:
    """An even share of the layers, and the output head, as on the last stage."""
    return changed(whole, layers=whole.layers[: -(-len(whole.layers) // stages)])


def measure(spec: _core.ModelSpec, flags: argparse.Namespace, batch: int, chunk: int = 0) -> Times:
    options = devices.engine_options(device=flags.device)
    options.max_batched_tokens = chunk
    with load_random(spec, options, "float16") as model:
        generate = functools.partial(model_tokens, model)
        workloads = [Workload(1, flags.prompt_tokens, 1, 3), Workload(1, 128, flags.new_tokens, 3)]
        workloads.append(Workload(batch, 4, flags.new_tokens, 3))  # Its prompts fit one chunk.
        timings = [time_in_turns([generate], workload, spec.vocabulary)[0] for workload in workloads]
    return Times(*((timing.step or timing.first_token).median for timing in timings))


def predict_tp(spec: _core.ModelSpec, alone: Times, ranks: int, link: Link, flags: argparse.Namespace) -> Times:
    added = (1000 * links.tp_seconds(spec, tokens, ranks, link) for tokens in (flags.prompt_tokens, 1, flags.batch))
    return Times(*(time + more for time, more in zip(astuple(alone), added, strict=True)))


def predict_stages(spec: _core.ModelSpec, whole: Times, alone: Times, stages: int, flags: argparse.Namespace) -> Times:
    """Through host memory. A prompt's chunks, and the parts of a batch, follow each other a tick apart."""

    def shift(tokens: int) -> float:
        return 1000 * links.boundary_seconds(spec, tokens, Link.HOST_MEMORY)

    chunks = -(-flags.prompt_tokens // flags.chunk)
    return Times(
        prefill=(chunks + stages - 1) * (alone.prefill / chunks + shift(min(flags.chunk, flags.prompt_tokens))),
        step=whole.step + stages * shift(1),
        batch_step=stages * (alone.batch_step + shift(-(-flags.batch // stages))),
    )


def report(shape: str, flags: argparse.Namespace) -> None:
    _, spec = describe(make_config(*SHAPES[shape]))
    spec.context = max(spec.context, flags.prompt_tokens + 1)
    columns = ["cards", f"prefill of {flags.prompt_tokens}", "step of 1", f"step of {flags.batch}"]
    measured, predicted = output.new_table(["alone"], columns), output.new_table(["split"], columns)
    whole = measure(spec, flags, flags.batch)
    measured.add_row("the whole model", "1", *whole.cells())
    for cards in flags.cards:
        rank = measure(tp_slice(spec, cards), flags, flags.batch)
        stage = measure(stage_slice(spec, cards), flags, -(-flags.batch // cards), flags.chunk)
        measured.add_row("a rank's slice", str(cards), *rank.cells())
        measured.add_row("a stage, with its part of the batch", str(cards), *stage.cells())
        for link in (Link.NVLINK, Link.PCIE_PEER, Link.HOST_MEMORY):
            predicted.add_row(f"tp, {link.words}", str(cards), *predict_tp(spec, rank, cards, link, flags).cells())
        predicted.add_row("pp, host memory", str(cards), *predict_stages(spec, whole, stage, cards, flags).cells())
    output.show(f"{shape} in float16, measured on {flags.device}, ms", measured)
    output.show("Predictions from those, not measurements, ms", predicted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--cards", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--prompt-tokens", type=int, default=links.PROMPT_TOKENS)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--chunk", type=int, default=512, help="Prompt tokens in a tick; the scheduler takes 512.")
    flags = parser.parse_args()
    for shape in flags.shapes:
        report(shape, flags)


if __name__ == "__main__":
    hide_torch()
    main()
