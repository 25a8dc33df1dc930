"""What splitting costs when all ranks share one device: each split's prefill and decode step against one rank's.

The ranks together do one rank's arithmetic, so a ratio above 1 is the price of exchanges and of smaller kernels.
"""

import argparse
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from shardwise import devices
from shardwise._util.extras import hide_torch
from shardwise.bench.collectives.children import Note, Outcome, run_tasks, serve
from shardwise.bench.engines.own import load_random, model_tokens
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Workload, time_in_turns
from shardwise.checkpoints.folder import make_config
from shardwise.cli import output
from shardwise.families import describe

_ONE_RANK = "tp=1"
_USUAL = ["tp=2", "tp=4", "tp=8", "pp=2", "tp=2,pp=2", "tp=2,host", "tp=4,host", "pp=2,host"]
_DECODE_PROMPT = 16  # Short, so that a large batch's prefill costs little and hides no step.


def read_split(text: str) -> Note:
    parts = text.split(",")
    if not all(re.fullmatch(r"[tp]p=[1-9]\d*|host|reproducible", part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is no split; join tp=N, pp=N, host or reproducible with commas")
    engine = {part[:2]: int(part[3:]) for part in parts if "=" in part} | {"reproducible": "reproducible" in parts}
    return {"label": text, "engine": engine, "transport": "host" if "host" in parts else ""}


def measure(task: Note) -> Iterator[Note]:
    _, spec = describe(make_config(*SHAPES[task["shape"]]))
    options = devices.engine_options(device=task["device"], timeout=task["timeout"], **task["engine"])
    with load_random(spec, options, task["dtype"]) as model:
        generate = functools.partial(model_tokens, model)
        yield {"transport": model._engine.placement().transport.name}
        for name, sizes in task["workloads"].items():
            (timing,) = time_in_turns([generate], Workload(*sizes), spec.vocabulary)
            yield {name: (timing.step or timing.first_token).median}


def workloads(flags: argparse.Namespace) -> dict[str, list[int]]:
    prefill = {f"prefill of {flags.prompt_tokens}": [1, flags.prompt_tokens, 1, flags.repeats]}
    steps = {f"step of {batch}": [batch, _DECODE_PROMPT, flags.new_tokens, flags.repeats] for batch in flags.batches}
    return (prefill if flags.prompt_tokens else {}) | steps


def run(splits: list[Note], flags: argparse.Namespace) -> dict[str, Note]:
    """Splits with the same transport share a process, until one of them fails."""
    common: Note = {name: getattr(flags, name) for name in ("shape", "device", "dtype", "timeout")}
    common["workloads"] = workloads(flags)
    outcomes: dict[str, Outcome] = {}
    for transport in dict.fromkeys(split["transport"] for split in splits):
        tasks = [split | common for split in splits if split["transport"] == transport]
        print(f"measuring {' '.join(task['label'] for task in tasks)}", file=sys.stderr)
        variables = {"SHARDWISE_GPU_TRANSPORT": transport}
        found = run_tasks([str(Path(__file__).resolve()), "--worker"], tasks, [variables], flags.timeout + 30)
        outcomes |= {task["label"]: outcome for task, outcome in zip(tasks, found, strict=True)}
    return {
        label: {name: value for note in outcome.notes[0] for name, value in note.items()} | {"problem": outcome.problem}
        for label, outcome in outcomes.items()
    }


def show(results: dict[str, Note], flags: argparse.Namespace) -> None:
    names, alone = list(workloads(flags)), results[_ONE_RANK]
    table = output.new_table(["split"], [header for name in names for header in (f"{name}, ms", "ratio")])
    table.add_column("transport")
    for label, figures in results.items():
        cells = []
        for name in names:
            time = figures.get(name)
            cells += [f"{time:.3f}" if time else "", f"{time / alone[name]:.3f}" if time and name in alone else ""]
        table.add_row(label, *cells, f"FAILED: {figures['problem']}" if figures["problem"] else figures["transport"])
    output.show(f"{flags.shape} in {flags.dtype}, with all ranks on {flags.device}", table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "splits",
        nargs="*",
        type=read_split,
        help=f"Such as tp=2,pp=2,host,reproducible. One rank always runs. Default: {' '.join(_USUAL)}.",
    )
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--prompt-tokens", type=int, default=2048, help="0 times no prefill.")
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 64], help="Of the decode steps. May be empty.")
    parser.add_argument("--new-tokens", type=int, default=33)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=15, help="Seconds that a rank waits for another.")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if flags.new_tokens < 2:
        parser.error(f"--new-tokens {flags.new_tokens} leaves no decode step; use 2 or more")
    splits = {split["label"]: split for split in [read_split(_ONE_RANK), *(flags.splits or map(read_split, _USUAL))]}
    results = run(list(splits.values()), flags)
    if flags.json:
        print(json.dumps(results, indent=2))
    else:
        show(results, flags)
    sys.exit(any(figures["problem"] for figures in results.values()))


if __name__ == "__main__":
    hide_torch()
    if sys.argv[1:2] == ["--worker"]:
        serve(measure)
    else:
        main()
