"""`shardwise bench`."""

import dataclasses
import sys
from typing import Annotated

import typer

from shardwise.bench.drafters import HEAD_SHAPES
from shardwise.bench.engines import CHANGES, NAMES, Contestant
from shardwise.bench.run import Measurement, benchmark
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Milliseconds, Workload
from shardwise.cli import output
from shardwise.cli.bench_collectives import bench_collectives
from shardwise.cli.load_flags import LoadFlags, with_load_flags
from shardwise.errors import ConfigError


def _cells(time: Milliseconds | None, tokens: int, share: float | None, ceiling: float | None) -> list[str]:
    if time is None:
        return ["", "", "", ""]
    spread = f"{(time.most - time.least) / time.median:.0%}"
    reached = f"{share:.0%} of " + (f"{ceiling / 1e9:,.0f}" if ceiling else "the bound") if share else ""
    return [f"{time.median:.3f}", spread, f"{1000 * tokens / time.median:,.1f}", reached]


def _print_table(results: list[Measurement]) -> None:
    prefill = ["first token\nms", "spread", "tokens\na second", "FMA peak\nGFLOP/s"]
    decode = ["step\nms", "spread", "tokens\na second", "read ceiling\nGB/s"]
    table = output.new_table(["model", "engine", "dtype"], ["batch", "prompt", *prefill, *decode])
    notes = {}
    for result in results:
        batch, prompt = result.workload.batch, result.workload.prompt_tokens
        read = None if result.bounds_ms else result.ceilings.read_bytes_per_second
        arithmetic = result.ceilings.float32_operations_per_second
        table.add_row(
            *(result.model, result.engine, result.quantize or result.dtype, str(batch), str(prompt)),
            *_cells(result.first_token_ms, batch * prompt, result.arithmetic_share, arithmetic),
            *_cells(result.step_ms, batch, result.read_share, read),
        )
        notes[result.engine] = result.description
        if (least := result.bounds_ms) and (rates := result.ceilings.offloading):
            notes[f"{result.model} on {result.engine}"] = (
                f"a lone row's step is bound to {least.step:.2f} ms, with the host at {rates.host / 1e9:.0f} GB/s; "
                f"the weights cross the bus in {least.transfer:.1f} ms, at {rates.bus / 1e9:.0f} GB/s"
            )
    output.show(*(f"{name}: {note}" for name, note in notes.items()), table)


@with_load_flags()
def bench(
    models: Annotated[
        list[str] | None,
        typer.Argument(help=f"Hub names, folders, or these shapes with random weights: {', '.join(SHAPES)}."),
    ] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="Prompts at once. May be repeated. Default: 1.")
    ] = None,
    prompt_tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Tokens in each prompt. May be repeated. Default: 128.")
    ] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens to generate for each prompt.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only the model's config.")] = False,
    speculate: Annotated[
        str | None,
        typer.Option(
            metavar="DRAFTER",
            help="lookup, mtp, or a drafter's hub name or folder; or with random weights, a model's shape or "
            f"{', '.join(HEAD_SHAPES)}. A step is then the time a token. Default: no drafts.",
        ),
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(help=f"Also time {', '.join(NAMES)}. May be repeated. After a colon: {CHANGES}."),
    ] = None,
    collectives: Annotated[
        bool,
        typer.Option("--collectives", help="Take no model: time the exchanges between ranks, and check every split."),
    ] = False,
    as_json: output.Json = False,
    *,
    flags: LoadFlags,
) -> None:
    """Measure the first token and a decode step, beside this machine's memory ceiling.

    Here --quantize also takes fp8-block, fp8-row, awq, gptq, nvfp4 and mxfp4, which get random codes.
    """
    if collectives:
        if models or batch or prompt_tokens or peer or random_weights or speculate is not None:
            raise ConfigError("--collectives has its own models and sizes; give it no model, workload, drafter or peer")
        bench_collectives(flags, as_json=as_json)
        return
    if not models:
        raise ConfigError("bench needs a model or a shape, such as gpt-2; or give --collectives")
    peers = [Contestant.read(label) for label in peer or []]
    workloads = [
        Workload(size, length, new_tokens, repeats) for length in prompt_tokens or [128] for size in batch or [1]
    ]
    results = []
    for name in models:
        print(f"measuring {name}", file=sys.stderr)
        results += benchmark(
            name,
            flags.for_engine(),
            workloads,
            peers,
            **flags.for_checkpoint(),
            random_weights=random_weights,
            speculate=speculate,
        )
    if as_json:
        output.show_json([dataclasses.asdict(result) for result in results])
    else:
        _print_table(results)
