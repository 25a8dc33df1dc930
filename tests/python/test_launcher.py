"""`shardwise launch`, with scripts that need no model."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import warm
from processes import LAUNCH, environment, free_port, run

SHOW = """
import json, os, sys
facts = {"argv": sys.argv, "path": sys.path[0], "name": __name__, "cpus": sorted(os.sched_getaffinity(0)), **os.environ}
os.write(1, (json.dumps(facts) + "\\n").encode())
"""

# Each rank leaves a child that ignores SIGTERM in a session of its own, and waits until all have.
LINGER = """
import os, pathlib, subprocess, sys, time
child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 300"], start_new_session=True)
pathlib.Path(f"new{os.environ['RANK']}").write_text(f"{os.getpid()} {child.pid}")
os.rename(f"new{os.environ['RANK']}", f"pids{os.environ['RANK']}")
while not (os.path.exists("pids0") and os.path.exists("pids1")):
    time.sleep(0.01)
if os.environ["RANK"] == "1":
    exec(sys.argv[-1])
time.sleep(300)
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text)
        return tmp_path / "script.py"

    return write


def launch(*words, **variables):
    return run([*LAUNCH, *words], **{"CUDA_VISIBLE_DEVICES": "", **variables})


def shown(result):
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda facts: facts["RANK"])


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def started(folder):
    return [[int(number) for number in (folder / f"pids{rank}").read_text().split()] for rank in range(2)]


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def test_variables_and_arguments(script):
    path, arguments = script(SHOW), ["--num_gpus", "7", "--", "--help", "", "a b", "$HOME", "é;'\"", "-q"]
    ranks = shown(launch("--num_gpus=2", path, *arguments))
    for rank, facts in enumerate(ranks):
        assert facts["argv"] == [str(path), f"--local_rank={rank}", *arguments]
        assert (facts["path"], facts["name"]) == (str(path.parent), "__main__")
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "MASTER_ADDR")
        assert [facts[name] for name in names] == [str(rank), str(rank), "2", "2", "0", "1", "127.0.0.1"]
    assert ranks[0]["MASTER_PORT"] == ranks[1]["MASTER_PORT"]


@pytest.mark.parametrize(
    ("visible", "flags", "assigned"),
    [
        ("0,2", ["--num_gpus", 2], "0,2"),
        ("3,2,5", ["--num_accelerators", 2], "3,2"),
        ("GPU-a,GPU-b", [], "GPU-a,GPU-b"),
        ("0,1,2,3", ["--include", "localhost:3,1"], "1,3"),
        ("0,1,2", ["-e", "localhost:1"], "0,2"),
        ("4,5", ["-i", "localhost"], "4,5"),
    ],
)
def test_gpus_are_assigned_from_the_visible_ones(script, visible, flags, assigned):
    ranks = shown(launch(*flags, script(SHOW), CUDA_VISIBLE_DEVICES=visible))
    assert [facts["CUDA_VISIBLE_DEVICES"] for facts in ranks] == [assigned] * 2


def test_a_hostfile_of_this_host(script, tmp_path):
    (tmp_path / "hosts").write_bytes("\ufeff# ours\r\nlocalhost\tslots=3  # big\r\n\r\nother slots=2\r\n".encode())
    assert len(shown(launch("-H", tmp_path / "hosts", "--num_nodes", 1, script(SHOW)))) == 3
    assert len(shown(launch("-H", tmp_path / "hosts", "--exclude", "other@localhost:0", script(SHOW)))) == 2
    assert "there is no ssh on the PATH" in launch("-H", tmp_path / "hosts", script(SHOW), PATH="").stderr


def test_modules_programs_logs_and_cores(script, tmp_path):
    script(SHOW)
    (facts,) = shown(launch("--num_gpus", 1, "--module", "--no_local_rank", "script", "x", cwd=tmp_path))
    assert facts["argv"] == [str(tmp_path / "script.py"), "x"]
    code = "import deepspeed; print(deepspeed.__name__)"
    assert launch("--num_gpus", 1, "--no_python", "--no_local_rank", sys.executable, "-c", code).stdout == "shardwise\n"

    cpu = max(os.sched_getaffinity(0))
    flags = [
        "--num_gpus",
        1,
        "--bind_cores_to_rank",
        "--bind_core_list",
        cpu,
        "--enable_each_rank_log",
        tmp_path / "logs",
    ]
    result = launch("-q", *flags, tmp_path / "script.py")
    assert (result.stdout, result.stderr) == ("", "")
    (log,) = (tmp_path / "logs").glob("*_rank0.log")
    assert (json.loads(log.read_text())["cpus"], json.loads(log.read_text())["OMP_NUM_THREADS"]) == ([cpu], "1")


@pytest.mark.parametrize("words", [["script.py"], ["--module", "script"]])
def test_the_script_stays_the_main_module(script, tmp_path, words):
    script("""
import atexit, os, pickle
class Result: pass
os.chdir("/")
atexit.register(lambda: print(os.path.abspath(__file__), type(pickle.loads(pickle.dumps(Result()))) is Result))
""")
    assert launch("--num_gpus", 1, *words, cwd=tmp_path).stdout == f"{tmp_path / 'script.py'} True\n"


def test_deepspeed_means_shardwise_for_the_script_alone(script):
    probe = "import importlib.util as u; s = u.find_spec('deepspeed'); print(bool(s) and 'shardwise' in s.origin)"
    text = f"""
import deepspeed, shardwise, subprocess, sys
print(deepspeed is shardwise)
subprocess.run([sys.executable, '-c', {probe!r}])
"""
    assert launch("--num_gpus", 1, script(text)).stdout == "True\nFalse\n"


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        ("sys.exit(3)", 3, "rank 1 exited with status 3"),
        ("raise ValueError", 1, "rank 1 exited with status 1"),
        ("os.kill(os.getpid(), 9)", 247, "rank 1 was ended by signal 9"),
        ("os.kill(os.getppid(), 15)", 1, "got SIGTERM"),
        ("os.kill(os.getppid(), 2)", 1, "got SIGINT"),
        ("os.kill(os.getppid(), 9)", 247, "supervisor was ended by signal 9"),
    ],
)
def test_the_first_failure_ends_everything(script, tmp_path, action, status, message):
    default_interrupt = ["env", "--default-signal=INT"]  # A shell's background jobs ignore it.
    result = run(
        [*default_interrupt, *LAUNCH, "--num_gpus", 2, script(LINGER), action], cwd=tmp_path, CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == status
    assert message in result.stderr
    assert not any(is_running(process) for rank in started(tmp_path) for process in rank)


# It finishes its work on SIGTERM, which takes as many seconds as its last argument says.
DRAIN = """
import os, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready")
signal.sigwait([signal.SIGTERM])
print("draining")
time.sleep(float(sys.argv[-1]))
print("drained")
"""


@pytest.mark.parametrize(
    ("work", "limit", "signals", "rest"),
    [("3.3", 3600, 1, "drained\n"), ("3600", 3600, 2, ""), ("3600", 0, 1, None)],
    ids=["longer than after a failure", "second signal", "out of time"],
)
def test_sigterm_lets_ranks_finish_their_work(script, work, limit, signals, rest):
    variables = environment(CUDA_VISIBLE_DEVICES="", SHARDWISE_DRAIN_SECONDS=limit)
    command = [*LAUNCH, "-q", "--num_gpus", "1", script(DRAIN), work]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        launcher.terminate()
        assert launcher.stdout.readline() == ("" if rest is None else "draining\n")
        if signals == 2:
            launcher.terminate()
        assert launcher.stdout.read() == (rest or "")
    assert launcher.returncode == 1


def test_a_frozen_rank_is_named(script, tmp_path):
    path = script("""
import os, pathlib, signal, sys, time
note = pathlib.Path("process")
if os.environ["RANK"] == "0":
    note.symlink_to(f"/proc/{os.getpid()}/stat")
    os.kill(os.getpid(), signal.SIGSTOP)
while not (note.exists() and ") T " in note.read_text()):
    time.sleep(0.01)
sys.exit(4)
""")
    result = launch("--num_gpus", 2, path, cwd=tmp_path)
    assert "rank 1 exited with status 4; rank 0 was frozen" in result.stderr
    assert not (tmp_path / "process").exists()


def test_nothing_outlives_a_killed_launcher(script, tmp_path):
    command = [*LAUNCH, "-q", "--num_gpus", "2", script(LINGER), "pass"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(CUDA_VISIBLE_DEVICES="")) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("pids?"))) == 2)
        launcher.kill()
    wait_until(lambda: not any(is_running(process) for rank in started(tmp_path) for process in rank))
    assert launcher.returncode == -signal.SIGKILL


@pytest.mark.parametrize("same_port", [False, True])
def test_two_jobs_at_once_keep_apart(script, same_port):
    path = script("""
import sys, torch, deepspeed
deepspeed.init_distributed()
total = torch.tensor([int(sys.argv[-1])])
torch.distributed.all_reduce(total)
sys.stdout.write(f"{total.item()} ")
torch.distributed.destroy_process_group()
""")
    flags = ["--num_gpus", "2", *(["--master_port", str(free_port())] if same_port else [])]
    options = {"env": environment(CUDA_VISIBLE_DEVICES=""), "stdout": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen([*warm.launch(), *flags, path, value], **options) for value in ("1", "10")]
    assert [job.communicate()[0] for job in jobs] == ["2 2 ", "20 20 "]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num_gpus", 3], "only GPUs 0,2 are visible"),
        (["--num_gpus", 0], "--num_gpus=0 is not a rank count"),
        (["--num_nodes", 2], "--num_nodes=2 is more than"),
        (["--include", "localhost:1"], "has no slot 1"),
        (["--include", "worker-1:0"], "names 'worker-1:0'"),
        (["--exclude", "localhost:0,2"], "leaves no slot"),
        (["--include", "localhost", "--num_gpus", 1], "rule each other out"),
        (["--no_ssh", "--node_rank", 1], "--node_rank=1 is too high for 1 host"),
        (["--no_python", "absent"], "No such file or directory: 'absent'"),
        (["--module", "--no_python"], "give one of them"),
        (["--autotuning", "run"], "is for training"),
        (["--master_port", 70000], "is no port"),
        (["--bind_core_list", "0-x"], "--bind_core_list=0-x"),
        (["--num_gpu", 2], "unrecognized arguments: --num_gpu"),
        (["absent.py"], "there is no script absent.py"),
    ],
    ids=str,
)
def test_refusals(script, flags, message):
    result = launch(*flags, script(SHOW), CUDA_VISIBLE_DEVICES="0,2")
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_built_package_needs_no_compiler(reference):
    ids = reference("gpt2").prompt(5)
    code = f"""
import shardwise
model = shardwise.load({str(reference("gpt2").folder)!r}, tp=2, device="cpu")
print(model.generate({ids}, max_new_tokens=8).token_ids)
"""
    result = run([sys.executable, "-c", code], PATH="", CUDA_HOME=None, CC=None, CXX=None)
    assert result.stdout == f"{reference('gpt2').generate(ids, max_new_tokens=8)}\n", result.stderr


def test_the_report():
    command = [sys.executable, "-m", "shardwise", "report"]
    facts = json.loads(run([*command, "--json"]).stdout)
    assert "portable" in facts["cpu"]["kernels"]
    assert bool(facts["gpus"]) != bool(facts["gpu_problem"])
    assert all(gpu["dtypes"] and gpu["memory"] > 1e9 for gpu in facts["gpus"])
    table = run([*command, "--hide_operator_status"]).stdout
    assert facts["cpu"]["name"] in table
    assert facts["libraries"]["transformers"] in table
