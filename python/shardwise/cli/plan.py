"""`shardwise plan`."""

import dataclasses
import itertools
from typing import Annotated

import typer

from shardwise import _core, devices
from shardwise.cli import lora_flags, memory_plan, offload_plan, output
from shardwise.cli.load_flags import LoadFlags, with_load_flags


def _print_offloading(offloading: offload_plan.Offloading) -> None:
    table = output.new_table(["weights"], ["on the card", "in host memory"])
    for placed in offloading.weights:
        table.add_row(placed.role, *map(_core.format_bytes, (placed.on_card, placed.on_host)))
    room = offloading.kv_cache_bytes
    flag = f" For that, load it with --kv-cache-bytes {room}." * offloading.needs_kv_cache_bytes
    output.show(table, f"That leaves {_core.format_bytes(room)} for each KV cache.{flag}")
    if speed := offloading.speed:
        host, card, bus = (f"{rate / 1e9:,.0f} GB/s" for rate in dataclasses.astuple(speed.rates))
        output.show(
            f"Predicted for one request: {speed.tokens_per_second:,.1f} tokens a second, and long prompts at up to "
            f"{speed.most_prompt_tokens_per_second:,.0f}. This host reads {host}; "
            f"{'a card is taken to read' if speed.assumes_card else 'its card reads'} {card}, over a bus of {bus}."
        )


def _print_table(result: memory_plan.Plan) -> None:
    staged = result.split.pp > 1
    table = output.new_table(["stage"] * staged + ["ranks"], ["weights", "KV cache", "workspace", "total"])
    parts = [(rank.weights, rank.kv_cache, rank.workspace) for rank in result.ranks]
    cells = [[_core.format_bytes(size) for size in (*sizes, sum(sizes))] for sizes in parts]
    for (stage, row), alike in itertools.groupby(
        range(len(cells)), lambda rank: (rank // result.split.tp, cells[rank])
    ):
        first, *others = alike
        table.add_row(*[str(stage)] * staged, f"{first}-{others[-1]}" if others else str(first), *row)
    work = f"{result.batch} sequence{'s' * (result.batch > 1)} of {result.length} tokens"
    types = devices.describe_types(result.dtype, result.quantize)
    if result.kv_cache_dtype:
        work += f" with an {result.kv_cache_dtype} KV cache"
    if result.speculate:
        work += f", with drafts from {result.speculate}"
    if result.adapters:
        work += f", with the adapters {', '.join(result.adapters)}"
    if result.vision_tower:
        work += f", with a vision tower of {_core.format_bytes(result.vision_tower)} on rank 0"
    if on_host := sum(rank.host_weights for rank in result.ranks):
        work += f", with {_core.format_bytes(on_host)} of weights in host memory"
    output.show(f"{result.model} in {types} on {result.device}, for {work}", table, result.verdict)
    if result.offloading:
        _print_offloading(result.offloading)
    if result.advice:
        output.show(result.advice)


@with_load_flags(
    "tp",
    "pp",
    "device",
    "dtype",
    "quantize",
    "offload",
    "reproducible",
    "threads",
    "kv_cache_dtype",
    "revision",
    "subfolder",
    "token",
)
def plan(
    model: Annotated[str, typer.Argument(help="A hub name or a folder. No weights are downloaded or loaded.")],
    batch: Annotated[int, typer.Option(help="Sequences that run at once.")] = 1,
    length: Annotated[int | None, typer.Option(help="Tokens of each, with its prompt. Default: 2048.")] = None,
    memory: Annotated[
        str | None, typer.Option(help="What each rank may take of its device, such as 24GB. Default: ask this machine.")
    ] = None,
    speculate: Annotated[
        str | None, typer.Option(metavar="DRAFTER", help="Count lookup, mtp, or a drafter's hub name or folder too.")
    ] = None,
    lora: lora_flags.Lora = None,
    images: Annotated[bool, typer.Option("--images", help="Count the vision tower too. It needs PyTorch.")] = False,
    as_json: output.Json = False,
    *,
    flags: LoadFlags,
) -> None:
    """Work out each rank's memory, whether it fits, and if not, what would; and which split suits the links."""
    result = memory_plan.plan(
        model,
        flags,
        batch=batch,
        length=length,
        memory=memory,
        speculate=speculate,
        lora=lora_flags.adapters(lora),
        images=images,
    )
    if as_json:
        output.show_json(dataclasses.asdict(result))
    else:
        _print_table(result)
