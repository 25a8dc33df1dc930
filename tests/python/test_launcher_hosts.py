"""`shardwise launch` on two hosts with a real sshd. Rank 0 is on alpha, and ranks 1 and 2 are on beta."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import needs
from launcher_hosts import OTHER_PORT, finish, two_ssh_hosts, wait_until

SHOW = """
import json, os, socket, sys
socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])).close()
facts = {"argv": sys.argv[1:], "host": socket.gethostname(), "folder": os.getcwd(), **os.environ}
facts["cpus"] = len(os.sched_getaffinity(0))
os.write(1, (json.dumps(facts) + "\\n").encode())
"""

# Each rank leaves a child in a session of its own, says that it is ready, and does what the test then writes for it.
OBEY = """
import os, pathlib, signal, subprocess, sys, time
rank = os.environ["RANK"]
subprocess.Popen(["sleep", "300"], start_new_session=True)
exec(sys.argv[-1])
pathlib.Path(f"new{rank}").write_text(str(os.getpid()))
os.rename(f"new{rank}", f"ready{rank}")
while not os.path.exists(f"order{rank}"):
    time.sleep(0.01)
exec(pathlib.Path(f"order{rank}").read_text())
"""

AWKWARD = [
    *("", "a b", "$HOME", "$$", "${local_rank}", "%h", "`echo x`", "$(echo x)", "é;'\"", "\\", "*", "~", "#", ":"),
    *("two\nlines", "--num_gpus", "--", os.fsdecode(b"\xff")),
]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_ssh_hosts(tmp_path_factory.mktemp("hosts")) as cluster:
        yield cluster


@pytest.fixture
def cluster(hosts):
    yield hosts
    hosts.kill_processes()


@pytest.fixture
def work(tmp_path):
    folder = tmp_path / "our $work; 100%h"
    folder.mkdir()
    (folder / "show.py").write_text(SHOW)
    (folder / "obey.py").write_text(OBEY)
    return folder


def shown(result):
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda facts: facts["RANK"])


def column(ranks, name):
    return [facts.get(name) for facts in ranks]


def await_ranks(work, *launchers):
    """Returns the three ranks' process ids."""
    wait_until(lambda: len(list(work.glob("ready?"))) == 3 or any(one.poll() is not None for one in launchers))
    for launcher in launchers:
        assert launcher.poll() is None, finish(launcher).stderr
    return [int((work / f"ready{rank}").read_text()) for rank in range(3)]


def order(work, rank, code):
    (work / "draft").write_text(code)
    (work / "draft").rename(work / f"order{rank}")


def stat_fields(process):
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()


def state(process):
    try:
        return stat_fields(process)[0]
    except OSError:
        return None


def parent(process):
    return int(stat_fields(process)[1])


def last_line(result):
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


def assert_all_ends(cluster):
    """If it does not, the test's time limit says so."""
    wait_until(lambda: not cluster.processes())
    assert not list((cluster.folder / "tmp").glob("shardwise-*"))


def test_ranks_get_their_places_and_text_stays_text(cluster, work):
    text = "".join(AWKWARD)
    (work / ".deepspeed_env").write_text("FROM_FILE=a b;$(echo x)\n")
    (work / "it's a venv").write_text(
        'printf "Welcome"; export SOURCED="with $# arguments"; cd "${BASH_SOURCE%/*}/home"'
    )
    (work / "home").mkdir()
    (work / "home" / "secrets.py").write_text("raise SystemExit('the agent took this for a module of Python')")
    flags = ["--venv_script", "it's a venv", "--ssh_port", OTHER_PORT, "--launcher_args", "-4"]
    result = cluster.run(*flags, "show.py", *AWKWARD, cwd=work, NCCL_TEXT=text, PRIVATE="1", PYTHONPATH="a b")
    ranks = shown(result)
    expected = {
        "host": ["alpha", "beta", "beta"],
        "argv": [[f"--local_rank={local_rank}", *AWKWARD] for local_rank in (0, 0, 1)],
        "RANK": ["0", "1", "2"],
        "LOCAL_RANK": ["0", "0", "1"],
        "LOCAL_SIZE": ["1", "2", "2"],
        "LOCAL_WORLD_SIZE": ["1", "2", "2"],
        "CROSS_RANK": ["0", "1", "1"],
    }
    everywhere = {
        "CROSS_SIZE": "2",
        "WORLD_SIZE": "3",
        "MASTER_ADDR": cluster.hosts[0].address,
        "folder": str(work),
        "PYTHONPATH": f"{work}:a b",
        "NCCL_TEXT": text,
        "FROM_FILE": "a b;$(echo x)",
        "SOURCED": "with 0 arguments",
        "PRIVATE": None,
    }
    expected.update({name: [value] * 3 for name, value in everywhere.items()})
    assert {name: column(ranks, name) for name in expected} == expected
    assert all(facts["SSH_CONNECTION"].endswith(f" {OTHER_PORT}") for facts in ranks)
    assert "Welcome" in result.stderr
    assert "starting ranks 1-2 on the CPU of beta" in result.stderr
    assert not cluster.processes()


def test_each_host_picks_its_gpus_and_keeps_its_logs(cluster, work):
    """The first host goes by a name that only ssh knows."""
    (work / "hosts").write_text("alias-of-alpha slots=3\nunused slots=1\nbeta slots=3\n")
    (work / "gpus").write_text("CUDA_VISIBLE_DEVICES=GPU-a,GPU-b,GPU-c")
    flags = ["-q", "-H", "hosts", "--include", "beta:2@alias-of-alpha:1", "--enable_each_rank_log", "logs"]
    result = cluster.run(*flags, "--module", "show", cwd=work, DS_ACCELERATOR=None, DS_ENV_FILE="gpus")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    ranks = [json.loads(next(work.glob(f"logs/*_rank{rank}.log")).read_text()) for rank in range(2)]
    assert column(ranks, "host") == ["alpha", "beta"]
    assert column(ranks, "CUDA_VISIBLE_DEVICES") == ["GPU-b", "GPU-c"]
    assert column(ranks, "MASTER_ADDR") == [cluster.hosts[0].address] * 2


def test_a_model_runs_on_both_hosts(cluster, work, reference):
    source = reference("gpt2")
    ids = source.prompt(5)
    (work / "infer.py").write_text(f"""
import json, os, socket, shardwise
with shardwise.load({str(source.folder)!r}, device="cpu", timeout=120) as model:
    tokens = model.generate({ids}, max_new_tokens=8).token_ids
facts = dict(os.environ, tokens=tokens, host=socket.gethostname())
os.write(1, (json.dumps(facts) + "\\n").encode())
""")
    result = cluster.run("--num_gpus", 1, "infer.py", cwd=work)
    assert column(shown(result), "host") == ["alpha", "beta"]
    assert column(shown(result), "tokens") == [source.generate(ids, max_new_tokens=8)] * 2
    assert not cluster.processes()


# Like Slurm, it starts a task on each node in an order of its own, with the caller's variables.
SRUN = """#!/bin/bash
printf '%s\\n' "$@" > srun.arguments
while [[ $1 == --* ]]; do shift; done
for node in beta alpha; do ssh $node "SLURMD_NODENAME=$node $(printf '%q ' "$@")" & done
wait
"""


@pytest.mark.parametrize(("launcher", "program"), [("pdsh", "pdsh"), ("OpenMPI", "ompi_info"), ("slurm", "bash")])
def test_other_launch_back_ends(cluster, work, launcher, program):
    if not shutil.which(program):
        needs.skip("hosts", f"{launcher} is not installed")
    (cluster.folder / "bin" / "srun").write_text(SRUN)
    (cluster.folder / "bin" / "srun").chmod(0o755)
    more = {"pdsh": "-t 60", "OpenMPI": "--allow-run-as-root", "slurm": "--comment='a b'"}[launcher]
    flags = ["--launcher", launcher, "--launcher_args", more, "--num_gpus", 1, "--no_local_rank"]
    text = "".join(AWKWARD)
    ranks = shown(cluster.run(*flags, "show.py", *AWKWARD, cwd=work, NCCL_TEXT=text, PYTHONPATH="100%h 'b'"))
    assert column(ranks, "host") == ["alpha", "beta"]
    assert (column(ranks, "argv"), column(ranks, "NCCL_TEXT")) == ([AWKWARD] * 2, [text] * 2)
    assert column(ranks, "cpus") == [len(os.sched_getaffinity(0))] * 2
    assert column(ranks, "OMPI_COMM_WORLD_SIZE") == [None] * 2
    if launcher == "slurm":
        recorded = set((work / "srun.arguments").read_text().splitlines())
        assert {"--nodelist=alpha,beta", "--ntasks=2", "--ntasks-per-node=1", "--comment=a b"} <= recorded
    assert_all_ends(cluster)


def test_a_killed_rank_and_a_frozen_one_are_named_and_no_output_is_lost(cluster, work):
    launcher = cluster.start("obey.py", "pass", cwd=work)
    ranks = await_ranks(work, launcher)
    os.kill(ranks[0], signal.SIGSTOP)
    wait_until(lambda: state(ranks[0]) == "T")
    flood = "sys.stdout.buffer.write(b'\\xff\\0' * 2_000_000); print('last words', file=sys.stderr)"
    order(work, 2, f"{flood}; os.kill(os.getpid(), 9)")
    result = finish(launcher)
    assert (result.returncode, result.stdout == os.fsdecode(b"\xff\0") * 2_000_000) == (247, True)
    assert "last words\nerror: rank 2 on beta was ended by signal 9" in result.stderr
    assert "; rank 0 on alpha was frozen" in last_line(result)
    assert not cluster.processes()


def test_both_sides_end_when_the_link_goes_silent(cluster, work):
    launcher = cluster.start("obey.py", "pass", cwd=work, SHARDWISE_SILENCE_SECONDS=4)
    os.kill(await_ranks(work, launcher)[1], signal.SIGSTOP)
    for host in cluster.hosts:
        host.plug(False)
    try:
        result = finish(launcher)
        assert_all_ends(cluster)
    finally:
        for host in cluster.hosts:
            host.plug(True)
    assert result.returncode == 1
    assert last_line(result).startswith("error: lost touch with beta (ranks 1-2): nothing came for 4 s")


def test_nothing_outlives_a_killed_launcher_or_agent_and_no_secret_shows(cluster, work):
    (work / ".deepspeed_env").write_text("TOKEN=swordfish")
    launcher = cluster.start("--log_level=debug", "obey.py", "assert os.environ['TOKEN']", cwd=work)
    rank = await_ranks(work, launcher)[1]
    os.kill(rank, signal.SIGSTOP)
    commands = cluster.processes()
    agent = parent(parent(rank))
    assert "launcher.agent" in commands[agent]
    os.kill(agent, signal.SIGKILL)
    launcher.kill()
    result = finish(launcher)
    assert result.returncode == -signal.SIGKILL
    assert sum("launcher.store" in command for command in commands.values()) == 1
    assert "swordfish" not in "".join([*commands.values(), result.stderr])
    assert_all_ends(cluster)


@pytest.mark.parametrize(
    ("victim", "status", "message"),
    [
        ("agent", 1, "lost touch with beta (ranks 1-2): the connection closed"),
        ("supervisor", 247, "the ranks' supervisor on beta was ended by signal 9"),
        ("store", 247, "the store of torch.distributed on alpha was ended by signal 9"),
    ],
)
def test_a_killed_part_of_the_launcher_is_named_and_ends_the_job(cluster, work, victim, status, message):
    launcher = cluster.start("obey.py", "pass", cwd=work)
    supervisor = parent(await_ranks(work, launcher)[1])
    (store,) = (process for process, command in cluster.processes().items() if "launcher.store" in command)
    os.kill({"agent": parent(supervisor), "supervisor": supervisor, "store": store}[victim], signal.SIGKILL)
    result = finish(launcher)
    assert result.returncode == status
    assert last_line(result).startswith(f"error: {message}")
    assert_all_ends(cluster)


def test_sigterm_lets_ranks_drain_until_a_second_signal(cluster, work):
    note_it = "signal.signal(signal.SIGTERM, lambda *_: open('terminated', 'a').write(rank))"
    launcher = cluster.start("obey.py", note_it, cwd=work, SHARDWISE_DRAIN_SECONDS=3600)
    ranks = await_ranks(work, launcher)
    launcher.terminate()
    wait_until(lambda: (work / "terminated").exists() and len((work / "terminated").read_text()) >= 3)
    order(work, 0, "pass")  # The store is on its host, and must outlast it.
    reach_store = "import socket; socket.create_connection((os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']))"
    order(work, 1, f"time.sleep(3.5); {reach_store}; print('drained')")  # Longer than after a failure.
    wait_until(lambda: state(ranks[1]) is None)
    assert state(ranks[2]) is not None
    launcher.send_signal(signal.SIGINT)
    result = finish(launcher)
    assert (result.returncode, result.stdout) == (1, "drained\n")
    assert last_line(result) == "error: the launcher got SIGTERM; all ranks have been stopped"
    assert sorted((work / "terminated").read_text()) == ["0", "1", "2"]
    assert not cluster.processes()


def test_launchers_started_by_hand_fail_together(cluster, work):
    greet = "print(socket.gethostname(), os.environ['WORLD_SIZE'], os.environ['MASTER_ADDR'], end=';')"
    command = ["obey.py", f"import socket; {greet}"]
    launchers = [cluster.start("--no_ssh", "--node_rank", node, *command, cwd=work, on=node) for node in (1, 0)]
    await_ranks(work, *launchers)
    order(work, 2, "sys.exit(5)")
    beta, alpha = map(finish, launchers)
    for result in (alpha, beta):
        assert result.returncode == 5
        assert last_line(result) == "error: rank 2 on beta exited with status 5; all ranks have been stopped"
    assert alpha.stdout.split(";")[0] == f"alpha 3 {cluster.hosts[0].address}"
    assert beta.stdout.count("beta") == 2
    assert not cluster.processes()


def test_launchers_that_disagree_both_say_so(cluster, work):
    flags = ["--no_ssh", "-H", "", "--master_addr", "alpha"]
    launchers = [
        cluster.start(*flags, "--node_rank", node, "--num_nodes", 2 + node, "show.py", cwd=work, on=node)
        for node in (0, 1)
    ]
    for result in map(finish, launchers):
        assert result.returncode == 1
        assert "--node_rank=1 counts 3 hosts, and the first counts 2" in last_line(result)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ssh_port", 23, "--include", "beta"], "nothing could be started on beta: ssh exited with status 255"),
        (["--include", "beta:7"], "on beta: this host has no slot 7"),
        (["--master_addr", "localhost"], "of alpha cannot be reached (localhost from beta: Connection refused"),
    ],
    ids=["no login", "no slot", "wrong address"],
)
def test_what_only_the_hosts_can_refuse(cluster, work, flags, message):
    result = cluster.run(*flags, "show.py", cwd=work)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in last_line(result)
    assert_all_ends(cluster)
