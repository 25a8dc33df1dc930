"""`shardwise bench --collectives`: what passes, what fails, and that no child's fate ends the run."""

import json
import textwrap

import pytest
from typer.testing import CliRunner

from shardwise.bench.collectives import run as checking
from shardwise.bench.collectives.children import Outcome, run_tasks
from shardwise.bench.collectives.routes import Route
from shardwise.cli import app
from shardwise.errors import ConfigError
from shardwise.links import Split

THREADS = Route("shared memory", as_processes=False)


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_every_route_of_a_device_passes(device):
    result = invoke("--collectives", "--device", device, "--tp", 2, "--json")
    report = json.loads(result.stdout)
    assert [check for check in report["checks"] if check["status"] == "FAIL"] == []
    assert (result.exit_code, report["passed"]) == (0, True)
    passed = [check for check in report["checks"] if check["status"] == "PASS"]
    media = {"shared memory", "gloo"} if device == "cpu" else {"peer memory", "host memory"}
    assert {check["medium"] for check in passed} >= media
    assert len({check["transport"] for check in passed if check["split"]["tp"] == 2}) >= len(media)
    assert len({(check["subject"], check["split"]["pp"], check["ranks_as"]) for check in passed}) == 8
    timings = [timing for check in passed for timing in check["timings"]]
    names = {"all_reduce", "gather", "gather_logits", "broadcast", "shift"}
    assert {timing["collective"] for timing in timings} == names
    assert all(timing["checked"] > 0 and timing["microseconds"] > 0 for timing in timings)


def fake_children(program, tasks, variables, deadline):
    """Stages give other logits, and one size of all-reduce a wrong sum."""

    def notes(task):
        if task["kind"] == "survey":
            return [{"hardware": {"gpus": [], "links": []}}]
        if task["kind"] == "model":
            return [{"digests": {"logits": task["engine"]["pp"], "tokens": 0}}]
        sizes = {"collective": "all_reduce", "rows": 4, "bytes": 65536, "microseconds": 7.5, "checked": 100}
        return [{"timing": sizes | {"wrong": 3 * (task["engine"]["tp"] > 1)}}]

    return [Outcome([notes(task)]) for task in tasks]


def test_wrong_sums_and_bits_fail_and_what_cannot_run_is_skipped(monkeypatch):
    monkeypatch.setattr(checking, "run_tasks", fake_children)
    monkeypatch.setattr(checking, "find_routes", lambda *_, **__: [THREADS, Route("NCCL", True, obstacle="it is away")])
    result = invoke("--collectives", "--device", "cpu", "--tp", 4)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert "FAIL collectives tp=4 shared memory threads 3 wrong values, in all_reduce of 4 rows" in lines
    assert "PASS model tp=4 shared memory threads logits and tokens have one rank's bits" in lines
    assert "FAIL model tp=2 with pp=2 shared memory threads logits differ from one rank's" in lines
    assert "SKIP model pp=4 NCCL processes it is away" in lines
    assert lines[-1] == "FAIL: 2 passed, 3 failed, 5 skipped."


def test_every_process_must_have_one_ranks_bits():
    outcome = Outcome([[{"digests": {"logits": "a"}}], [{"digests": {"logits": "b"}}]])
    assert checking.judge("model", Split(2), THREADS, outcome, {"logits": "a"}).status == "FAIL"


def test_right_results_through_another_medium_are_no_pass():
    route, digests = Route("peer memory", False, must_be_direct=True, must_spin=True), {"logits": "a"}
    for through_host, outside, status in ((False, False, "PASS"), (True, False, "FAIL"), (False, True, "FAIL")):
        transport = {"name": "", "through_host_memory": through_host, "waits_outside_kernels": outside}
        outcome = Outcome([[{"transport": transport, "digests": digests}]])
        assert checking.judge("model", Split(2), route, outcome, digests).status == status


@pytest.fixture
def program(tmp_path):
    (script := tmp_path / "child.py").write_text(
        textwrap.dedent("""
            import os, signal, time
            from shardwise.bench.collectives.children import serve
            from shardwise.errors import DeviceError

            def perform(task):
                yield {"began": task["do"]}
                if task["do"] == "hang" or (task["do"] == "crash" and os.environ["RANK"] == "0"):
                    time.sleep(600)
                elif task["do"] == "crash":
                    os.kill(os.getpid(), signal.SIGKILL)
                elif task["do"] == "raise":
                    raise DeviceError("the card fell off")
                elif task["do"] == "leave":
                    os._exit(0)

            serve(perform)
        """)
    )
    return [str(script)]


def test_tasks_go_on_after_a_crash_an_error_and_an_early_exit(program):
    outcomes = run_tasks(program, [{"do": what} for what in ("crash", "raise", "leave", "work")], [{}, {}], 120)
    crashed, raised, left, worked = (outcome.problem for outcome in outcomes)
    assert crashed == "process 1: crashed (Killed)"
    assert raised.endswith(": the card fell off")
    assert (left, worked) == ("a process ended before its work was done", None)
    assert outcomes[-1].notes == [[{"began": "work"}]] * 2


def test_a_child_that_hangs_is_ended(program):
    (outcome,) = run_tasks(program, [{"do": "hang"}], [{}], 0.3)
    assert outcome.problem == "hung: no progress for 0.3 s"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a model"),
        (["gpt-2", "--collectives"], "give it no model"),
        (["--collectives", "--tp", 1], "takes 2 to 8 ranks, and got 1"),
        (["--collectives", "--tp", 3, "--pp", 3], "and got 9"),
        (["--collectives", "--quantize", "int8"], "--quantize does not apply"),
        (["--collectives", "--timeout", 0], "timeout=0"),
        (["--collectives", "--device", "cuda:98,cuda:99"], "there is no cuda:98"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ConfigError, match=message):
        invoke("--device", "cpu", *arguments)
