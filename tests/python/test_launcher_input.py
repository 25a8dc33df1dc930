"""What is made of hostfiles, flags, .deepspeed_env and launchers' variables. Nothing is started."""

import pytest

import shardwise
from shardwise.distributed.job import Job, job_at, job_from_variables
from shardwise.launcher import sockets
from shardwise.launcher.backends import choose_backends
from shardwise.launcher.connection import Inbox
from shardwise.launcher.flags import read_flags
from shardwise.launcher.hostfile import Host, choose_hosts, read_hostfile
from shardwise.launcher.limits import Limits
from shardwise.launcher.variables import forwarded_variables


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "hosts").write_text("a slots=2\nb slots=4\nc slots=1\n")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def flags_of(*words):
    return read_flags(["-H", "hosts", *words, "script.py"])


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=2\nme@b.example slots=4",
        b"\xef\xbb\xbfa slots=2\r\nme@b.example slots=4\r\n",
        b"a slots=2\rme@b.example slots=4\r",
        b"# caf\xc3\xa9\n\n\ta\t slots=2\t# big\n  # c slots=1\nme@b.example  slots = 4#small \n \n",
        "a\N{NO-BREAK SPACE}slots=2\r\nme@b.example slots=4\r\n".encode(),
        b"a slots=2 max_slots=8\nme@b.example max-slots = 4 slots=4 # All.",
        b"a max_slots=2\nme@b.example slots=4",
    ],
)
def test_hostfiles_as_people_type_them(folder, data):
    (folder / "hosts").write_bytes(data)
    assert list(read_hostfile(folder / "hosts").items()) == [("a", 2), ("me@b.example", 4)]


@pytest.mark.parametrize(
    "line",
    [
        "a slots=1",
        "b",
        "b slots=0",
        "b slots=2 x",
        "-v slots=1",
        "me@-v slots=1",
        "b,c slots=1",
        "b[1-2] slots=1",
        "b slots=4 max_slots=2",
        "b slots=1 slots=2",
        "b slots=1 port=2222",
    ],
)
def test_a_bad_line_of_a_hostfile_is_named(folder, line):
    (folder / "hosts").write_text(f"a slots=1\n\n{line}\n")
    with pytest.raises(shardwise.Error, match="line 3 of"):
        read_hostfile(folder / "hosts")


@pytest.mark.parametrize(
    ("words", "hosts"),
    [
        (["--num_nodes", "-1", "--num_gpus", "-1"], [Host("a", 2), Host("b", 4), Host("c", 1)]),
        (["--num_nodes", "2", "--num_gpus", "1"], [Host("a", 1), Host("b", 1)]),
        (["--include", "c@b:3,1"], [Host("b", 4, included=[1, 3]), Host("c", 1)]),
        (["--exclude", "a@b:2"], [Host("b", 4, excluded=[2]), Host("c", 1)]),
        (["--exclude", "a:1,0"], [Host("b", 4), Host("c", 1)]),
        (
            ["-H", "", "--no_ssh", "--node_rank", "1", "--num_nodes", "2", "--master_addr", "a"],
            [Host("node 0"), Host("node 1")],
        ),
    ],
)
def test_flags_select_hosts_in_the_hostfiles_order(words, hosts):
    assert choose_hosts(flags_of(*words), []) == hosts


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--num_nodes", "4"], "--num_nodes=4 is more than the 3 known"),
        (["--include", "a:0@a:1"], "names a twice"),
        (["--exclude", "d"], "names 'd'; give a host among a, b, c"),
        (["--exclude", "a@b@c:0"], "leaves no slot"),
        (["--no_ssh"], "add --node_rank"),
        (["--node_rank", "1"], "add --no_ssh"),
        (["--no_ssh", "--node_rank", "0", "--venv_script", "x"], "source it yourself"),
        (["-H", "absent", "--no_ssh", "--node_rank", "0", "--num_nodes", "2"], "there is no hostfile absent"),
        (["--ssh_port", "-2"], "--ssh_port=-2 is no port"),
        (["--launcher_args", "-o 'x"], "has an open quote"),
    ],
)
def test_refused_flags(words, message):
    with pytest.raises(shardwise.Error, match=message):
        choose_hosts(flags_of(*words), [])


@pytest.mark.parametrize("value", ["soon", "1", "nan", "inf"])
def test_a_bad_limit(monkeypatch, value):
    monkeypatch.setenv("SHARDWISE_SILENCE_SECONDS", value)
    with pytest.raises(shardwise.Error, match=f"SHARDWISE_SILENCE_SECONDS='{value}'"):
        Limits.from_variables()


def test_a_name_that_a_launch_back_end_would_misread():
    with pytest.raises(shardwise.Error, match="would misread the host a:2"):
        choose_backends(flags_of("--launcher", "openmpi"), Limits(30, 30), [Host("a:2")])


def test_the_working_folders_variables_win(folder):
    (folder / "home" / ".deepspeed_env").write_text("NCCL_A=home\nNCCL_B=home\n")
    lines = [
        "\ufeffNCCL_B=work",
        "# C=1",
        "",
        "export D = 'a \"b\" $c'",
        "E=x=y # z",
        "F=",
        'G="a" "b"',
        "PATH=/x:$PATH",
    ]
    (folder / ".deepspeed_env").write_bytes("\r\n".join(lines).encode())
    own, warnings = {"NCCL_A": "own", "UCX_X": "own", "HF_TOKEN": "own", "CUDA_VISIBLE_DEVICES": "0"}, []
    assert forwarded_variables(own, warnings) == {
        "NCCL_A": "home",
        "NCCL_B": "work",
        "UCX_X": "own",
        "D": 'a "b" $c',
        "E": "x=y",
        "F": "",
        "G": '"a" "b"',
        "PATH": "/x:$PATH",
    }
    (warning,) = warnings
    assert "holds $PATH, which is not expanded" in warning


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=eth0\t# The fast one.", "eth0"),
        ("A= # Unset for now.", ""),
        ("A=#fff", "#fff"),
        ('A={"k":"x \\" #y"} # z', '{"k":"x \\" #y"}'),
        ("A=pass#word", "pass#word"),
        ("A='x # y'  # It's quoted.", "x # y"),
        ("A=it's # It's not.", "it's"),
        ('A=-x "y # z"', '-x "y # z"'),
    ],
)
def test_a_comment_starts_after_a_blank_and_outside_quotes(folder, line, value):
    (folder / ".deepspeed_env").write_text(line)
    assert forwarded_variables({}, []) == {"A": value}


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_files_that_are_not_utf_8_are_named(folder, encoding):
    (folder / "hosts").write_text("a slots=1 # caf\xe9", encoding)
    (folder / ".deepspeed_env").write_text("A=caf\xe9", encoding)
    with pytest.raises(shardwise.Error, match="hosts is not UTF-8"):
        read_hostfile(folder / "hosts")
    with pytest.raises(shardwise.Error, match="deepspeed_env is not UTF-8"):
        forwarded_variables({}, [])


def variables_of(text):
    return dict(word.split("=") for word in text.split())


SLURM = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3"


@pytest.mark.parametrize(
    ("others", "job"),
    [
        ("", Job(9, 11, 1, 3)),
        ("PMI_RANK=9 PMI_SIZE=11", Job(9, 11, 1, 3)),
        ("RANK=9 WORLD_SIZE=11", Job(9, 11, 1, 3)),
        ("RANK=9 WORLD_SIZE=11 LOCAL_RANK=0 PMI_RANK=9 PMI_SIZE=11", Job(9, 11, 0, 3)),
        ("RANK=5 WORLD_SIZE=22 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 PMI_RANK=9 PMI_SIZE=11", Job(5, 22, 1, 2)),
        ("RANK=5 WORLD_SIZE=22 LOCAL_RANK=1 LOCAL_SIZE=2", Job(5, 22, 1, 2)),
        ("PMI_RANK=20 PMI_SIZE=22 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2", Job(20, 22, 0, 2)),
        ("PMI_RANK=20 PMI_SIZE=22 PMI_LOCAL_RANK=0 PMI_LOCAL_SIZE=2", Job(20, 22, 0, 2)),
        ("RANK=2 WORLD_SIZE=4", Job(2, 4, 2, 4)),
    ],
)
def test_a_ranks_place_on_its_host_comes_from_the_launchers_that_agree_on_the_rank(others, job):
    assert job_from_variables(variables_of(f"{SLURM} {others}")) == job


def test_a_rank_that_the_program_names_keeps_its_place_on_its_host():
    assert job_at(9, 11, variables_of(SLURM)) == Job(9, 11, 1, 3)
    assert job_at(5, 8, {"LOCAL_RANK": "1"}) == Job(5, 8, 1, 8)


def test_bad_files_of_variables(folder):
    (folder / "other").write_text("A=1\nTOKEN swordfish\n")
    with pytest.raises(shardwise.Error, match=r"line 2 of .*other sets no variable") as refusal:
        forwarded_variables({"DS_ENV_FILE": "other"}, [])
    assert "swordfish" not in str(refusal.value)
    with pytest.raises(FileNotFoundError, match="DS_ENV_FILE=absent"):
        forwarded_variables({"DS_ENV_FILE": "absent"}, [])


def test_only_a_client_with_the_key_is_accepted():
    inbox = Inbox()
    server = sockets.Server(0, "this job", lambda connection: inbox.post("connected", connection=connection))
    with pytest.raises(ConnectionError, match="another program answers"):
        sockets.connect("127.0.0.1", server.port, "another job")
    with sockets.connect("127.0.0.1", server.port, "this job") as client, inbox.take(60).body["connection"] as accepted:
        assert accepted.getpeername()[1] == client.getsockname()[1]
    server.close()
    assert inbox.take(0).kind == "nothing"
