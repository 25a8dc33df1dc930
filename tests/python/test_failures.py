"""A rank that is killed, frozen or cut off is named by the others, and nothing is left behind."""

import gc
import os
import re
import signal
from pathlib import Path

import pytest

import shardwise
from faults import PHASES, stopped_at
from hosts import two_hosts
from processes import job_variables
from reference import values_of
from shardwise.compat.live import give_back_memory

LONG = 200  # A death must be noticed without waiting for this timeout, and the test's own patience is less.
SHORT = 2


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.fixture
def saved(reference, tmp_path):
    """A folder that holds another model, which must stay whole and alone."""
    with shardwise.load(reference("gpt2").folder, device="cpu") as model:
        model.save(tmp_path)
    before = sorted(tmp_path.rglob("*")), values_of(tmp_path)
    yield tmp_path
    assert (sorted(tmp_path.rglob("*")), values_of(tmp_path)) == before


def check_survivors(ranks, victim, fault):
    if fault == "kill":
        ranks[victim][0].kill()
    kind = "StateError" if fault == "kill" else "RankTimeoutError"
    for process, pipe in (rank for number, rank in enumerate(ranks) if number != victim):
        assert pipe.poll(60)
        error = pipe.recv()
        assert re.match(rf"(StateError: the model has failed[^:]*|{kind}): .*\brank {victim}(;| has)", error), error
        process.join(60)
        assert process.exitcode == 0


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(("fault", "victim"), [("kill", 0), ("freeze", 1)])
def test_on_one_host(reference, saved, fault, victim, phase):
    options = {"device": "cpu", "timeout": LONG if fault == "kill" else SHORT}
    with stopped_at(phase, victim, job_variables(3), [None] * 3, reference("bloom").folder, saved, **options) as ranks:
        check_survivors(ranks, victim, fault)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(("fault", "victim"), [("kill", 2), ("freeze", 0), ("cut", 2)])
def test_across_hosts(reference, saved, hosts, fault, victim, phase):
    variables = [own | {"MASTER_ADDR": hosts[0].address, "LOCAL_WORLD_SIZE": 1} for own in job_variables(3)]
    namespaces = [hosts[rank // 2].namespace for rank in range(3)]
    options = {"device": "cpu", "timeout": LONG if fault == "kill" else SHORT}
    with stopped_at(phase, victim, variables, namespaces, reference("bloom").folder, saved, **options) as ranks:
        if fault != "cut":
            return check_survivors(ranks, victim, fault)
        hosts[1].plug(False)
        try:
            os.kill(ranks[victim][0].pid, signal.SIGCONT)
            check_survivors(ranks, victim, fault)
            assert re.search(r"rank [01](;| has)", ranks[victim][1].recv())
        finally:
            hosts[1].plug(True)


@pytest.mark.parametrize(("hosts", "fault"), [(None, "kill"), ("ab", "kill"), ("ab", "freeze")])
def test_while_gpus_decode(gpu, reference, saved, hosts, fault):
    options, folder = {"device": gpu, "timeout": LONG if fault == "kill" else 15}, reference("bloom").folder
    with stopped_at("decode", 1, job_variables(2, hosts), [None] * 2, folder, saved, **options) as ranks:
        check_survivors(ranks, 1, fault)


def test_loading_and_closing_leaks_nothing(device, reference):
    def cycle(times):
        for _ in range(times):
            with shardwise.load(reference("llama-256").folder, device=device, tp=2, threads=4) as model:
                model.generate([1, 2, 3], max_new_tokens=2)
        gc.collect()
        give_back_memory()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, [len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")]

    (memory, counts), (later_memory, later_counts) = cycle(10), cycle(100)
    assert later_counts[0] <= counts[0]
    assert later_counts[1] <= counts[1]
    assert later_memory - memory < 12e6  # One model's weights.
