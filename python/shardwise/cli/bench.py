"""`shardwise bench`."""

import dataclasses
import sys
from typing import Annotated

import typer

from shardwise import devices
from shardwise.bench.run import Measurement, benchmark
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Workload
from shardwise.cli import load_flags, output


def _print_table(results: list[Measurement]) -> None:
    compared = results[0].transformers_step_ms is not None
    headers = [
        "batch",
        "prompt",
        "first token\nms",
        "step\nms",
        "tokens\na second",
        "ceiling\nGB/s",
        "share of\nceiling",
    ]
    headers += ["transformers\nfirst token", "transformers\nstep"] * compared
    table = output.new_table(["model", "dtype"], headers)
    for result in results:
        peer = [result.transformers_first_token_ms, result.transformers_step_ms] * compared
        table.add_row(
            result.model,
            result.dtype,
            str(result.batch),
            str(result.prompt_tokens),
            f"{result.first_token_ms:.2f}",
            f"{result.step_ms:.3f}",
            f"{result.tokens_per_second:,.1f}",
            f"{result.read_ceiling_bytes_per_second / 1e9:,.1f}",
            f"{result.ceiling_share:.0%}",
            *(f"{milliseconds:.2f}" for milliseconds in peer),
        )
    output.show(results[0].placement, table)


def bench(
    models: Annotated[
        list[str],
        typer.Argument(help=f"Hub names, folders, or these shapes with random weights: {', '.join(SHAPES)}."),
    ],
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="Prompts at once. May be repeated. Default: 1.")
    ] = None,
    prompt_tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Tokens in each prompt. May be repeated. Default: 128.")
    ] = None,
    new_tokens: Annotated[int, typer.Option(min=2, help="Tokens to generate for each prompt.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only the model's config.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Also time transformers. Needs PyTorch.")] = False,
    as_json: output.Json = False,
    tp: load_flags.Tp = None,
    device: load_flags.Device = None,
    dtype: load_flags.Dtype = None,
    threads: load_flags.Threads = None,
    kv_cache_bytes: load_flags.KvCacheBytes = None,
    timeout: load_flags.Timeout = 600,
    revision: load_flags.Revision = None,
) -> None:
    """Measure the first token and a decode step, beside this machine's memory ceiling."""
    options = devices.engine_options(
        tp=tp,
        device=load_flags.split_devices(device),
        threads=threads,
        kv_cache_bytes=kv_cache_bytes,
        timeout=timeout,
    )
    workloads = [
        Workload(size, length, new_tokens, repeats) for length in prompt_tokens or [128] for size in batch or [1]
    ]
    results = []
    for name in models:
        print(f"measuring {name}", file=sys.stderr)
        results += benchmark(
            name,
            options,
            workloads,
            dtype=dtype,
            revision=revision,
            random_weights=random_weights,
            compare=compare,
        )
    if as_json:
        output.show_json([dataclasses.asdict(result) for result in results])
    else:
        _print_table(results)
