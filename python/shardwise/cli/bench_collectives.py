"""`shardwise bench --collectives`."""

import collections
import dataclasses
import sys

import typer
from rich.table import Table

from shardwise import _core, devices
from shardwise.bench.collectives.run import Report, check_machine, place_ranks
from shardwise.cli import output
from shardwise.cli.load_flags import LoadFlags
from shardwise.errors import ConfigError
from shardwise.links import Link

_HONOURED = ("tp", "pp", "device", "dtype", "threads", "timeout")
_TIMEOUT = 30  # Seconds, in place of `load`'s default, which allows for slow downloads.


def _machine(report: Report) -> list[str]:
    hardware = report.hardware
    lines = [", ".join(f"{name} {version}" for name, version in report.software.items())]
    for gpu in hardware["gpus"]:
        lines.append(
            f"{gpu['device']}: {gpu['name']}, {_core.format_bytes(gpu['memory'])}, sm_{gpu['compute_capability']}"
        )
    if hardware["gpus"]:
        lines += [f"Driver: {hardware['driver'] or 'unknown'}", f"Kernels: {hardware['cuda']}"]
    pairs = collections.defaultdict(list)
    for pair in hardware["links"]:
        pairs[Link[pair["link"]].words].append("-".join(pair["between"]).replace("cuda:", ""))
    lines += [f"Cards joined by {words}: {', '.join(joined)}" for words, joined in pairs.items()]
    return [*lines, f"Ranks on {', '.join(report.devices)}, in {report.dtype}"]


def _times(report: Report) -> Table:
    cells: dict[tuple[str, int, int], dict[str, str]] = collections.defaultdict(dict)
    columns: dict[str, None] = {}
    for check in report.checks:
        for timing in check.timings:
            columns[column := f"{check.medium}\n{check.ranks_as}"] = None
            time = f"{timing['microseconds']:,.1f}" + (" (failed)" if check.status == "FAIL" else "")
            cells[timing["collective"], timing["rows"], timing["bytes"]][column] = "wrong" if timing["wrong"] else time
    table = output.new_table(["microseconds for"], ["rows", "float32 size", *columns])
    for (name, rows, size), times in cells.items():
        table.add_row(name, str(rows), _core.format_bytes(size), *(times.get(column, "") for column in columns))
    return table


def _checks(report: Report) -> Table:
    table = output.new_table(["", "check", "split", "through", "ranks as", "result", "transport"], [])
    for check in report.checks:
        where = (str(check.split), check.medium, check.ranks_as)
        table.add_row(check.status, check.subject, *where, check.detail, check.transport or "")
    return table


def _print(report: Report) -> None:
    notes = []
    if "cpu" not in report.devices and len(set(report.devices)) < len(report.devices):
        notes.append(
            "Ranks share a card, so these times mean nothing for a link: processes take turns on it, "
            "and NCCL treats them as hosts and goes through sockets."
        )
    counts = collections.Counter(check.status for check in report.checks)
    tally = f"{counts['PASS']} passed, {counts['FAIL']} failed, {counts['SKIP']} skipped"
    verdict = f"{'PASS' if report.passed else 'FAIL'}: {tally}."
    output.show(*_machine(report), _times(report), *notes, _checks(report), verdict)


def bench_collectives(flags: LoadFlags, *, as_json: bool) -> None:
    defaults = LoadFlags()
    for name, value in dataclasses.asdict(flags).items():
        if name not in _HONOURED and value != getattr(defaults, name):
            raise ConfigError(f"--{name.replace('_', '-')} does not apply to --collectives; omit it")
    placed = place_ranks(flags.devices, flags.tp, flags.pp, flags.threads)
    placed.timeout = _TIMEOUT if flags.timeout == defaults.timeout else flags.timeout
    placed.validate()
    wanted = devices.wanted_dtype(flags.dtype)
    dtype = "float16" if wanted is None else wanted.name
    report = check_machine(placed, dtype, lambda what: print(f"checking {what}", file=sys.stderr))
    if as_json:
        output.show_json(dataclasses.asdict(report))
    else:
        _print(report)
    if not report.passed:
        raise typer.Exit(1)
