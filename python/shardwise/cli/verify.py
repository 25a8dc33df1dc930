"""`shardwise verify`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from shardwise import devices
from shardwise._util.extras import require_torch
from shardwise.cli import output
from shardwise.cli.load_flags import LoadFlags, with_load_flags
from shardwise.distributed.job import current_job
from shardwise.distributed.rendezvous import reporting_failures

if TYPE_CHECKING:
    from shardwise.verify.run import Verdict
    from shardwise.verify.trace import Distance


def _cells(found: "Distance | None") -> list[str]:
    if found is None:
        return ["NaN", "", ""]
    return [f"{found.logit_error:.1e}", f"{found.top_1_agreement:.1%}", f"{found.kl_divergence:.1e}"]


def _print_table(verdict: "Verdict") -> None:
    table = output.new_table(["phase", "against float32"], ["tokens", "logit error", "top-1", "KL", "bound"])
    for phase in verdict.phases:
        ours = f"shardwise, {verdict.dtype}"
        table.add_row(phase.name, ours, str(phase.tokens), *_cells(phase.engine), f"{phase.bound:.1e}")
        if phase.transformers:
            table.add_row("", f"transformers, {verdict.transformers_dtype}", "", *_cells(phase.transformers))
    failures = [f"{phase.name} first departs in {phase.departs_in}" for phase in verdict.phases if phase.departs_in]
    title = f"{verdict.model}, {verdict.layers} layer{'s' * (verdict.layers > 1)}: {verdict.placement}"
    if verdict.quantize:
        title += f"\nBoth sides have the same {verdict.quantize} weights."
    if verdict.kv_cache_dtype:
        title += f"\nBoth sides round their KV cache to {verdict.kv_cache_dtype}, and the float32 model does not."
    output.show(title, table, f"FAILED: {'; '.join(failures)}." if failures else "Passed.")


@with_load_flags()
def verify(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    layers: Annotated[int | None, typer.Option(help="Check only the first N, of a model too large.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Default: 128 tokens of English, or random ids.")] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="Decode steps to check.")] = 32,
    as_json: output.Json = False,
    *,
    flags: LoadFlags,
) -> None:
    """Compare the engine's logits with transformers' in float32. The status is 1 if they are too far apart."""
    require_torch("shardwise verify")
    from shardwise.verify import run

    options = devices.engine_options(**flags.for_engine(), job=current_job())
    with reporting_failures(options.devices):
        folder = flags.folder(model)
        verdict = run.verify(
            folder, options, dtype=flags.dtype, quantize=flags.quantize, layers=layers, text=prompt, steps=new_tokens
        )
    if options.devices.first_rank == 0:
        output.show_json(dataclasses.asdict(verdict)) if as_json else _print_table(verdict)
    raise typer.Exit(not verdict.passed)
