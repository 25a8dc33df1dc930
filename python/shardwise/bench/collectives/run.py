"""Runs every split on every route, and judges the results."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import shardwise
from shardwise import _core, devices
from shardwise.bench.collectives import worker
from shardwise.bench.collectives.children import Note, Outcome, run_tasks
from shardwise.bench.collectives.routes import Route, find_routes
from shardwise.errors import ConfigError
from shardwise.links import Link, Split

Status = Literal["PASS", "FAIL", "SKIP"]

_STARTING_SECONDS = 30  # For a child's imports, beyond the time after which its ranks give up on each other.


@dataclass(frozen=True)
class Check:
    subject: str  # "collectives" or "model".
    split: Split
    medium: str
    ranks_as: str
    status: Status
    detail: str
    transport: str | None = None  # What the engine says that it used.
    timings: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    passed: bool
    software: dict[str, str]
    hardware: Note
    devices: list[str]
    dtype: str
    checks: list[Check]


def place_ranks(device: Any, tp: int | None, pp: int, threads: int | None) -> _core.DeviceOptions:
    """By default a rank on each GPU, or two on the only one or on the CPU."""
    cards = _core.count_gpus().count
    if tp is None and pp == 1 and not isinstance(device, list):
        tp = max(2, min(cards, worker.MOST_RANKS)) if device in (None, "cuda") else 2
    if device is None and cards == 1:
        device = "cuda:0"
    placed = devices.engine_options(tp=tp, pp=pp, device=device, threads=threads).devices
    if not 2 <= placed.ranks <= worker.MOST_RANKS:
        raise ConfigError(f"--collectives takes 2 to {worker.MOST_RANKS} ranks, and got {placed.ranks}; change --tp")
    missing = set(placed.names) - {"cpu", *(f"cuda:{ordinal}" for ordinal in range(cards))}
    if missing:
        raise ConfigError(
            f"there is no {min(missing)}, since this process sees {cards} GPU(s); "
            "use fewer ranks, or let them share --device cuda:0 or cpu"
        )
    return placed


def _work(placed: _core.DeviceOptions) -> list[tuple[str, Split]]:
    """All ranks as one stage, as a stage each, and where they can be as both."""
    ranks = placed.ranks
    pure = [Split(ranks), Split(1, ranks)]
    stages = placed.stages if 1 < placed.stages < ranks else 2
    mixed = [Split(ranks // stages, stages)] if ranks % stages == 0 and ranks > stages else []
    return [("collectives", split) for split in pure] + [("model", split) for split in pure + mixed]


def _values(notes: Sequence[Note], key: str) -> list[Any]:
    return [note[key] for note in notes if key in note]


def _judge_sums(timings: Sequence[Note]) -> tuple[Status, str]:
    if faulty := [timing for timing in timings if timing["wrong"]]:
        where = ", ".join(f"{timing['collective']} of {timing['rows']} rows" for timing in faulty)
        return "FAIL", f"{sum(timing['wrong'] for timing in faulty):,} wrong values, in {where}"
    return "PASS", f"{sum(timing['checked'] for timing in timings):,} values are right"


def _judge_bits(outcome: Outcome, reference: Note) -> tuple[Status, str]:
    found = [digests for notes in outcome.notes for digests in _values(notes, "digests")]
    if unlike := [name for name, digest in reference.items() if any(digests[name] != digest for digests in found)]:
        return "FAIL", f"{' and '.join(unlike)} differ from one rank's"
    return "PASS", "logits and tokens have one rank's bits"


def judge(subject: str, split: Split, route: Route, outcome: Outcome, reference: Note) -> Check:
    """`reference` has the digests of one rank's results."""
    notes = outcome.notes[0]
    timings, transports, doing = (_values(notes, key) for key in ("timing", "transport", "doing"))
    status: Status
    if outcome.problem:
        status, detail = "FAIL", f"in {doing[-1] if doing else 'starting'}: {outcome.problem}"
    elif route.must_be_direct and any(transport["through_host_memory"] for transport in transports):
        status, detail = "FAIL", f"{route.medium} failed its test at load, and the ranks took host memory"
    elif route.must_spin and any(transport["waits_outside_kernels"] for transport in transports):
        status, detail = "FAIL", "waiting inside kernels failed its test at load, so steps are slow and are no graphs"
    else:
        status, detail = _judge_sums(timings) if subject == "collectives" else _judge_bits(outcome, reference)
    used = transports[0]["name"] if transports else None
    return Check(subject, split, route.medium, route.ranks_as, status, detail, used, timings)


class _Checker:
    def __init__(self, placed: _core.DeviceOptions, dtype: str) -> None:
        self._placed, self._dtype, self._timeout = placed, dtype, placed.timeout
        survey, alone = self._run(
            [{"kind": "survey", "devices": placed.names}, self._task("model", Split(1))], Route("", False)
        )
        self.hardware: Note = next(iter(_values(survey.notes[0], "hardware")), {"gpus": [], "links": []})
        self._reference: Note = next(iter(_values(alone.notes[0], "digests")), {})
        self.checks: list[Check] = []
        self._no_comparison = None
        if problem := survey.problem or alone.problem:
            self.checks.append(Check("model", Split(1), "", "", "FAIL", problem))
            self._no_comparison = "one rank alone failed"
        elif len({gpu["compute_capability"] for gpu in self.hardware["gpus"]}) > 1:
            self._no_comparison = "unlike cards do not give the same bits; choose like ones with --device"

    def _task(self, subject: str, split: Split) -> Note:
        engine = {"tp": split.tp, "pp": split.pp, "device": self._placed.names[: split.ranks], "timeout": self._timeout}
        return {"kind": subject, "dtype": self._dtype, "engine": engine | {"threads": self._placed.threads or None}}

    def _run(self, tasks: Sequence[Note], route: Route) -> list[Outcome]:
        variables = route.variables(self._placed.ranks)
        return run_tasks(["-m", worker.__name__], tasks, variables, self._timeout + _STARTING_SECONDS)

    def check(self, route: Route) -> None:
        work = _work(self._placed)
        obstacles = [route.obstacle or (self._no_comparison if subject == "model" else None) for subject, _ in work]
        tasks = [self._task(*item) for item, obstacle in zip(work, obstacles, strict=True) if not obstacle]
        outcomes = iter(self._run(tasks, route))
        for (subject, split), obstacle in zip(work, obstacles, strict=True):
            if obstacle:
                self.checks.append(Check(subject, split, route.medium, route.ranks_as, "SKIP", obstacle))
            else:
                self.checks.append(judge(subject, split, route, next(outcomes), self._reference))


def check_machine(placed: _core.DeviceOptions, dtype: str, announce: Callable[[str], None]) -> Report:
    """This process starts no GPU, so it outlives whatever happens to one."""
    announce("one rank")
    checker = _Checker(placed, dtype)
    has_peers = all(pair["link"] != Link.HOST_MEMORY.name for pair in checker.hardware["links"])
    for route in find_routes(placed, has_peers=has_peers):
        announce(f"{placed.ranks} ranks as {route.ranks_as}, through {route.medium}")
        checker.check(route)
    software = {"shardwise": shardwise.__version__, "Python": platform.python_version(), "system": platform.platform()}
    passed = all(check.status != "FAIL" for check in checker.checks)
    return Report(passed, software, checker.hardware, placed.names, dtype, checker.checks)
