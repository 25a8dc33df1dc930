"""`shardwise batch`: every line gets one answer, whatever the line holds and however often the job is stopped."""

import codecs
import contextlib
import errno
import gzip
import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import embedders
import servers
import shardwise
from processes import environment, run_ranks
from servers import NAME, NEVER_ENDS
from shardwise.batch import running
from shardwise.batch.input_file import open_input
from shardwise.batch.output_file import open_output
from shardwise.cli import app
from shardwise.errors import ConfigError, DeviceError, SaveError, StateError
from shardwise.server.app import POST_PATHS
from shardwise.server.served import ServedModel

LIMIT = 2000
HELLO = [{"role": "user", "content": "Hello"}]
FLAGS = ["--name", NAME, "--device", "cpu", "--threads", "1", "--reproducible"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return servers.save_tiny(tmp_path_factory.mktemp("batch")).folder


@pytest.fixture(scope="module")
def server(folder):
    with servers.serving(folder) as client:
        yield client


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"{custom_id}é", "max_tokens": 3, "temperature": 0}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False).encode()


class Job:
    def __init__(self, place, served):
        self.input, self.output, self.served = place / "in.jsonl", place / "out.jsonl", served

    def write(self, *lines):
        self.input.write_bytes(b"".join(one + b"\n" for one in lines))

    @contextlib.contextmanager
    def opened(self, name=NAME, limit=LIMIT):
        with open_input(self.input, limit) as source, open_output(self.output, source, name) as output:
            yield source, output

    def run(self, concurrency=8, **options):
        with self.opened(**options) as files:
            running.run(self.served, *files, concurrency=concurrency, reply_bytes=2**26)
        return self.answers()

    def answers(self):
        """By the input's line. None is there twice, and no line is torn."""
        *lines, rest = self.output.read_text("ascii").split("\n")
        found = {int(record["id"].rpartition("_")[2]): record for record in map(json.loads, lines)}
        assert (len(found), rest) == (len(lines), "")
        return found

    def texts(self):
        return {
            number: (record["custom_id"], record["error"] or record["response"]["body"]["choices"][0]["text"])
            for number, record in self.answers().items()
        }

    def command(self, folder, *flags):
        return CliRunner().invoke(app, ["batch", str(folder), str(self.input), str(self.output), *FLAGS, *flags])


@pytest.fixture
def job(tmp_path, server, monkeypatch):
    monkeypatch.setattr("shardwise.server.running.tune_process", lambda: None)  # This process runs other tests too.
    return Job(tmp_path, server.served)


def without_names(value):
    """Ids and times differ between two replies, and so does what the prefix cache held."""
    if isinstance(value, dict):
        varying = ("id", "created", "created_at", "completed_at", "usage")
        return {name: without_names(entry) for name, entry in value.items() if name not in varying}
    return list(map(without_names, value)) if isinstance(value, list) else value


def test_each_route_answers_as_it_does_over_http(job, server):
    chat = {"model": NAME, "messages": HELLO}
    bodies = {
        "/v1/completions": {"prompt": ["a", "b\u2028"], "n": 2, "seed": 1, "logprobs": 2, "echo": True},
        "/v1/chat/completions": chat | {"max_tokens": 5, "seed": 2},
        "/v1/responses": {"model": NAME, "input": "Hello", "max_output_tokens": 16, "temperature": 0},
        "/v1/messages": chat | {"max_tokens": 5, "temperature": 0},
        "/v1/messages/count_tokens": chat,
        "/tokenize": {"prompt": "Hello"},
        "/detokenize": {"tokens": [40, 41]},
    }
    job.write(*(line(path, path, **bodies.get(path, {"model": NAME})) for path in POST_PATHS))
    answers = job.run()
    for number, path in enumerate(POST_PATHS, 1):
        response, content = server.ask("POST", path, bodies.get(path, {"model": NAME}))
        record = answers[number]
        assert list(record) == ["id", "custom_id", "response", "error"]
        assert list(record["response"]) == ["status_code", "request_id", "body"]
        assert (record["custom_id"], record["response"]["status_code"]) == (path, response.status)
        assert (response.status == 200) == (path in bodies) == (record["error"] is None)
        assert without_names(record["response"]["body"]) == without_names(json.loads(content))


def test_an_embedding_model_answers_its_route(job, tmp_path):
    embedders.save_model(folder := tmp_path / "embedder")
    embedders.save_modules(folder, embedders.MEAN)
    job.write(line("texts", "/v1/embeddings", input=embedders.TEXTS[:3]))
    assert job.command(folder).exit_code == 0
    with shardwise.load(folder, device="cpu", threads=1, reproducible=True) as model:
        found = [entry["embedding"] for entry in job.answers()[1]["response"]["body"]["data"]]
        assert np.float32(found).tobytes() == model.embed(embedders.TEXTS[:3]).tobytes()


BAD_LINES = [
    (b'{"custom_id": "cut", "method": "PO', "cut", "invalid_json", "column 32"),
    (b"[" * 1900, None, "invalid_json", "not JSON"),
    (b"[1]", None, "invalid_json", "write an object"),
    (line("bytes").replace("é".encode(), b"\xe9"), "bytes", "invalid_encoding", "byte 0xe9"),
    (line("long", prompt="a" * 3 * LIMIT), "long", "line_too_long", "--max-line-bytes"),
    (line("good"), None, "duplicate_custom_id", '"good" is also that of line 1'),
    (line("good")[:-1], None, "invalid_json", "not JSON"),
    (line(None), None, "missing_required_parameter", "custom_id is missing"),
    (line(7), None, "invalid_custom_id", "custom_id=7"),
    (line("get").replace(b"POST", b"GET"), "get", "invalid_method", '"GET"'),
    (line("url", "/v1/models"), "url", "invalid_url", "/v1/chat/completions"),
    (line("list", ["/v1/models"]), "list", "invalid_url", "url=[...]"),
    (b'{"custom_id": "bare", "url": "/v1/completions"}', "bare", "missing_required_parameter", "body is missing"),
    (line("outside")[:-1] + b', "seed": 1}', "outside", "unknown_parameter", '"seed" is not a field'),
    (line("stream", prompt="a", stream=True), "stream", "unsupported_parameter", "body.stream"),
    (line("400", prompt="a", top_p=2), "400", "invalid_value", "top_p=2"),
    (line("nan", prompt="a", top_p=float("nan")), "nan", "invalid_json", "not JSON"),
    (line("half", prompt="X").replace(b"X", b"\\ud800"), "half", "invalid_json", "not JSON"),
    (line("404", prompt="a", model="gpt"), "404", "model_not_found", f"ask for {NAME}"),
]


def test_a_bad_line_gets_its_own_error(job):
    job.write(line("good"), b"", *(entry[0] for entry in BAD_LINES), b" \t", line("last"))
    answers = job.run()
    assert len(answers) == len(BAD_LINES) + 2
    for number, (_, custom_id, code, message) in enumerate(BAD_LINES, 3):
        error = answers[number]["error"]
        assert (answers[number]["custom_id"], error["code"], error["line"]) == (custom_id, code, number)
        assert error["message"].startswith(f"line {number}: ")
        assert message in error["message"]
    statuses = {
        record["custom_id"]: record["response"]["status_code"] for record in answers.values() if record["response"]
    }
    assert statuses == {"good": 200, "400": 400, "nan": 400, "half": 400, "404": 404, "last": 200}


def test_a_line_may_be_as_long_as_the_limit(job):
    exact = line("a", prompt="b", max_tokens=1).ljust(LIMIT)
    job.input.write_bytes(codecs.BOM_UTF8 + exact + b"\r\n" + exact.replace(b'"a"', b'"aa"'))
    assert [record["error"] and record["error"]["code"] for _, record in sorted(job.run().items())] == [
        None,
        "line_too_long",
    ]
    job.output.write_text(json.dumps(job.answers()[1]) + "\n")
    assert job.run(limit=2 * LIMIT)[2]["error"] is None


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_file_that_is_saved_another_way_is_the_same_input(job, end):
    job.write(line("a"), line("b"))
    job.run()
    expected = job.texts()
    job.output.write_bytes(job.output.read_bytes().splitlines(keepends=True)[0])
    job.input.write_bytes(end.join(codecs.BOM_UTF8 + line(name) for name in "ab"))
    job.run()
    assert job.texts() == expected


@pytest.mark.parametrize("encode", [lambda data: data.decode().encode("utf-16"), gzip.compress])
def test_a_file_that_is_no_utf_8_at_all_is_refused(job, encode):
    job.input.write_bytes(encode(line("a")))
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        job.run()
    assert not job.output.exists()


def test_an_empty_file_is_refused(job):
    job.write(b"")
    with pytest.raises(ConfigError, match="is empty"):
        job.run()


def test_the_input_may_be_a_pipe(job):
    os.mkfifo(job.input)
    threading.Thread(target=job.write, args=[line("a"), line("b")], daemon=True).start()
    assert sorted(record["custom_id"] for record in job.run().values()) == ["a", "b"]


def test_an_output_that_is_cut_at_any_byte_is_completed(job, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    job.write(line("a", "/tokenize", prompt="é"), b"7", b"7")
    expected, whole = job.run(concurrency=1), job.output.read_bytes()
    for size in range(len(whole) + 1):
        job.output.write_bytes(whole[:size])
        assert job.run(concurrency=1) == expected
        assert job.output.read_bytes() == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: b"my notes", "line 1 was not written by shardwise batch"),
        (lambda _: b'{"id":"batch_req_123","custom_id":"a"}', "line 1 was not written"),
        (lambda _: line("a") + b"\n", "line 1 was not written"),
        (lambda whole: whole + b"more", "line 3 was not written"),
        (lambda whole: whole + whole + whole[:9], "line 3 repeats an answer"),
        (lambda whole: whole[:200] + whole, "line 1 is damaged"),
    ],
)
def test_an_output_that_is_not_this_jobs_is_left_alone(job, change, message):
    job.write(line("a"), line("b"))
    job.run()
    job.output.write_bytes(content := change(job.output.read_bytes()))
    with pytest.raises(ConfigError, match=message):
        job.run()
    assert job.output.read_bytes() == content


@pytest.mark.parametrize("size", [70, -70, None])
def test_the_output_of_another_input_or_model_is_left_alone(job, size):
    job.write(line("a"), line("b"))
    job.run()
    job.output.write_bytes(content := job.output.read_bytes()[:size])
    with pytest.raises(ConfigError, match="another model or --name"):
        job.run(name="other")
    for lines in ([line("a"), line("b", prompt="c")], [b"", line("a"), line("b")], [line("a")]):
        job.write(*lines)
        with pytest.raises(ConfigError, match=r"another input, or .*in\.jsonl before an edit"):
            job.run()
    assert job.output.read_bytes() == content


def test_an_edit_during_the_run_ends_it(job):
    job.write(*(line(str(index), prompt="a" * 1000, max_tokens=0) for index in range(40)))
    with job.opened() as files:
        job.input.write_bytes(job.input.read_bytes().replace(b'"39"', b'"xx"'))
        with pytest.raises(ConfigError, match="has changed while it ran"):
            running.run(job.served, *files, concurrency=1, reply_bytes=2**26)
    assert len(job.answers()) == 39


def test_the_output_must_be_a_file_of_its_own(job):
    job.write(line("a"))
    os.link(job.input, job.output)
    with pytest.raises(ConfigError, match="is the input too"):
        job.run()
    assert job.input.read_bytes() == line("a") + b"\n"
    job.output.unlink()
    os.mkfifo(job.output)
    with pytest.raises(ConfigError, match="not a regular file"):
        job.run()


def test_a_second_run_on_one_output_is_refused(job):
    job.write(line("a"))
    with job.opened(), pytest.raises(ConfigError, match="another run is writing"):
        job.run()
    assert len(job.run()) == 1


def test_a_full_disk_leaves_whole_lines_to_resume_from(job, monkeypatch, server):
    job.write(*(line(str(index)) for index in range(9)), line("endless", **servers.ENDLESS))
    write = os.write

    def write_until_full(descriptor, data):
        if (room := 1500 - os.fstat(descriptor).st_size) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: min(room, 100)])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_until_full)
        with pytest.raises(SaveError, match=r"No space left.*resume"):
            job.run(concurrency=10)
    server.wait_until_idle()
    with job.opened() as (_, output):
        assert 0 < output.answered == len(job.answers()) < 9


def test_lines_pass_a_long_one_and_only_a_few_are_read_ahead(job):
    job.write(line("endless", **servers.ENDLESS), *(line(str(index)) for index in range(40)))
    with job.opened() as (source, output):
        add, has, read = output.add, output.has, []
        output.has = lambda number: read.append(number) or has(number)
        output.add = lambda *answer: add(*answer) if output.answered < 12 else sys.exit()
        with pytest.raises(SystemExit):
            running.run(job.served, source, output, concurrency=3, reply_bytes=2**26)
    assert len(job.answers()) == 12
    assert len(read) <= 12 + 3


def test_a_failed_engine_gives_no_line_its_answer(job, folder):
    job.write(line("short"), *(line(str(index), prompt="a", max_tokens=200, **NEVER_ENDS) for index in range(3)))
    with shardwise.load(folder, device="cpu", threads=1) as model, job.opened() as (source, output):
        add = output.add
        output.add = lambda *answer: (add(*answer), model.close())
        with pytest.raises(StateError, match="closed"):
            running.run(ServedModel(model, NAME), source, output, concurrency=1, reply_bytes=2**26)
    assert list(job.answers()) == [1]
    assert [record["error"] for record in job.run().values()] == [None] * 4


def test_a_line_that_fails_in_the_engine_is_left_for_the_next_run(job, folder, tmp_path):
    damaged = servers.save_tiny(tmp_path / "damaged")
    damaged.model.get_input_embeddings().weight.data[7] = float("nan")
    damaged.model.save_pretrained(damaged.folder)
    job.write(line("nan", prompt=[7], max_tokens=1), line("good", prompt=[8], max_tokens=1))
    result = job.command(damaged.folder, "--concurrency", "1")
    assert isinstance(result.exception, DeviceError)
    assert "first on line 1: the logits hold NaN" in str(result.exception)
    assert "1 of 2 lines answered" in result.stderr
    assert list(job.answers()) == [2]
    assert job.command(folder).exit_code == 0
    assert list(job.answers()) == [2, 1]


def test_the_summary_and_the_status_cover_earlier_runs(job, folder):
    job.write(line("a"), line("b", "\x9b2J"))
    first, again = job.command(folder), job.command("not loaded, since nothing is left")
    for result in (first, again):
        assert (result.exit_code, result.stdout) == (3, "")
        assert "2 of 2 lines answered, 1 of them with an error" in result.stderr
        assert 'line 2: url="\\x9b2J"' in result.stderr
    assert "after 2 of earlier runs" in again.stderr


def test_kills_lose_and_double_nothing(job, folder):
    lines = [line(str(index), prompt=str(index), max_tokens=40, seed=index, **NEVER_ENDS) for index in range(300)]
    lines[5::10] = [b"{"] * 30
    job.write(*lines)
    job.run(concurrency=300)
    expected = job.texts()
    job.output.write_bytes(b"")
    command = ["env", "--default-signal=INT", *servers.COMMAND]  # A shell's background jobs ignore it.
    command += ["batch", folder, job.input, job.output, *FLAGS, "--concurrency", "2"]
    for number, status in [(signal.SIGKILL, -9), (signal.SIGINT, 130)]:
        before = job.output.read_bytes().rpartition(b"\n")[0]
        with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
            while job.output.stat().st_size < len(before) + 5000:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.001)
            process.send_signal(number)
            errors = process.stderr.read()
        assert process.returncode == status, errors
        assert ("run the same command" in errors, "Traceback" in errors) == (number == signal.SIGINT, False)
        assert job.output.read_bytes().startswith(before)
    assert job.command(folder).exit_code == 3
    assert job.texts() == expected


def test_under_a_launcher_rank_0_writes(job, folder, tmp_path):
    job.write(line("a"), line("b"))
    job.run()
    expected = job.texts()
    job.output.unlink()
    (script := tmp_path / "command.py").write_text("from shardwise.cli import main; main()")
    run_ranks("cpu", 2, script, "batch", folder, job.input, job.output, *FLAGS)
    assert job.texts() == expected
