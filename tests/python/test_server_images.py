"""Images on every chat route, and where the server may get them."""

import base64
import contextlib
import http.client
import http.server
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

import warm
from image_models import UNWRITTEN, chat, file_of, photo
from processes import environment, job_variables, run
from servers import NAME, Client, serving
from shardwise.cli import app
from shardwise.server.limits import Limits
from shardwise.vision import Reading
from shardwise.vision.tower import Tower

pytest_plugins = ["image_fixtures"]

PHOTO = photo(44, 36)
PNG = file_of(PHOTO)
QUESTION = "What is it?"
GREEDY = {"temperature": 0, "max_tokens": 6}
CHAT = "/v1/chat/completions"


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def asking(url, question=QUESTION, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "high"}}, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": parts}], **GREEDY, **fields}


def post(client, path, body):
    response, content = client.ask("POST", path, body)
    return response.status, json.loads(content)


def answer(client, path, body):
    status, reply = post(client, path, body)
    assert status == 200, reply
    return reply


def refusal(client, body, path=CHAT):
    status, reply = post(client, path, body)
    assert status == 400, reply
    return reply["error"]["message"]


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 302, "/missing": 404}.get(name, 200))
        self.send_header("location", target or name)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(PNG)
            while name in ("/endless", "/slow"):
                self.wfile.write(bytes(2**16 if name == "/endless" else 1))
                time.sleep(0.01 * (name == "/slow"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """One that the server may fetch from, and one that it may not."""
    with contextlib.ExitStack() as stack:
        both = [stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files)) for _ in range(2)]
        for host in both:
            host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
            threading.Thread(target=host.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(host.shutdown)
        yield both


@pytest.fixture(scope="module")
def server(seeing, hosts):
    limits = Limits(image_hosts=(hosts[0].name,), fetch_seconds=1)
    with serving(seeing("qwen3_vl").folder, limits=limits) as client:
        yield client


@pytest.mark.parametrize("padding", [0, 2**16], ids=["small", "parsed apart"])
def test_every_route_gives_the_text_of_transformers(server, seeing, padding):
    source, url = seeing("qwen3_vl"), data_url(PNG + bytes(padding))
    ids = source.inputs(chat(PHOTO, QUESTION))["input_ids"][0].tolist()
    reply = answer(server, CHAT, asking(url, logit_bias=dict.fromkeys(UNWRITTEN, -100)))
    assert text_of(reply) == source.processor.decode(source.generate(chat(PHOTO, QUESTION), 6))
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert answer(server, "/tokenize", {"messages": asking(url)["messages"]})["tokens"] == ids

    expected = text_of(answer(server, CHAT, asking(url)))
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    body = {"input": [{"role": "user", "content": parts}], "temperature": 0, "max_output_tokens": 6}
    assert answer(server, "/v1/responses", body)["output"][0]["content"][0]["text"] == expected
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]}
    assert answer(server, "/v1/messages", body | GREEDY)["content"][0]["text"] == expected
    assert answer(server, "/v1/messages/count_tokens", body) == {"input_tokens": len(ids)}


def test_a_tools_result_holds_an_image_on_every_route(server):
    url, opening = data_url(PNG), {"role": "user", "content": "Look"}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = asking(url)["messages"][0] | {"role": "tool", "tool_call_id": "c"}
    reply = answer(server, CHAT, {"messages": [opening, {"role": "assistant", "tool_calls": [call]}, result], **GREEDY})
    expected = text_of(reply), reply["usage"]["prompt_tokens"]
    assert expected[1] > 44 * 36 // 16

    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    items = [
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": parts},
    ]
    reply = answer(server, "/v1/responses", {"input": [opening, *items], "temperature": 0, "max_output_tokens": 6})
    assert (reply["output"][0]["content"][0]["text"], reply["usage"]["input_tokens"]) == expected

    blocks = [{"type": "image", "source": {"type": "url", "url": url}}, {"type": "text", "text": QUESTION}]
    turns = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks}]},
    ]
    assert (
        answer(server, "/v1/messages", {"messages": [opening, *turns], **GREEDY})["content"][0]["text"] == expected[0]
    )


def test_only_the_same_client_gains_from_an_image_that_was_seen(server, tower_runs):
    url = data_url(file_of(photo(44, 36, seed=5)))

    def cached(question, user):
        body = asking(url, f"Look at it closely. {question}", user=user)
        return answer(server, CHAT, body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    answer(server, "/tokenize", {"messages": asking(url)["messages"]})
    assert not tower_runs
    assert (cached("What?", "ann"), len(tower_runs)) == (0, 1)
    assert cached("Where?", "ann") > 44 * 36 // 16
    assert len(tower_runs) == 1
    assert (cached("What?", "bob"), len(tower_runs)) == (0, 2)


def test_the_tower_works_neither_for_a_refused_request_nor_for_a_client_that_left(server, tower_runs, monkeypatch):
    parts = [{"type": "image_url", "image_url": {"url": data_url(file_of(photo(8, 8, 50 + n)))}} for n in range(9)]
    body = {"model": NAME, "messages": [{"role": "user", "content": parts}]}
    assert "max_tokens" in refusal(server, body | {"max_tokens": 10**6})
    assert not tower_runs

    entered, free, ended, see, close = *(threading.Event() for _ in range(3)), Tower.__call__, Reading.__exit__
    monkeypatch.setattr(Tower, "__call__", lambda *given: entered.set() or (free.wait(60) and see(*given)))
    monkeypatch.setattr(Reading, "__exit__", lambda *given: close(*given) or ended.set())
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", CHAT, json.dumps(body), {"content-type": "application/json"})
        assert entered.wait(60)
    server.wait_for(queue_length=0)
    free.set()
    assert ended.wait(60)
    assert len(tower_runs) == 1


def test_text_is_answered_while_images_wait_for_the_tower(server, monkeypatch):
    entered, free, see = threading.Event(), threading.Event(), Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda *given: entered.set() or (free.wait(60) and see(*given)))
    with ThreadPoolExecutor(6) as pool:
        bodies = [asking(data_url(file_of(photo(8, 8, seed)))) for seed in range(6)]
        waiting = [pool.submit(answer, server, CHAT, body) for body in bodies]
        try:
            assert entered.wait(60)
            server.wait_for(queue_length=6)
            answer(server, CHAT, {"messages": [{"role": "user", "content": "Hi"}], **GREEDY})
            assert not any(future.done() for future in waiting)
        finally:
            free.set()
    assert all(future.result()["choices"] for future in waiting)


def test_a_bad_image_is_the_clients_error(server, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(PNG)
    for url in (str(path), path.as_uri()):
        assert "the server reads no files" in refusal(server, asking(url))
    assert "image 1 is a damaged image" in refusal(server, asking(data_url(PNG[:300])))
    assert "messages[0].content[0].image_url.url" in refusal(server, asking("data:image/png,abc"))
    assert "maximum context length" in refusal(server, asking(data_url(PNG), "x" * 2000))
    (message,) = asking(data_url(b"")).pop("messages")
    assert "101 images; send at most 100" in refusal(server, {"messages": [message] * 101})
    assert 'move it to the role "user"' in refusal(server, {"messages": [message | {"role": "system"}]})


def test_only_a_named_host_is_fetched_from_and_within_limits(server, hosts):
    named, other = (f"http://{host.name}" for host in hosts)
    expected = text_of(answer(server, CHAT, asking(data_url(PNG))))
    for url in (f"{named}/a photo.png", f"{named}/to?/photo.png"):
        assert text_of(answer(server, CHAT, asking(url))) == expected
    refusals = {
        f"{other}/photo.png": "--allowed-image-host does not name",
        f"{named}/to?{other}/photo.png": "--allowed-image-host does not name",
        f"{named}/to?file:///photo.png": "leads to no web address",
        f"{named}/loop": "redirects more than 3 times",
        f"{named}/missing": "status 404",
        f"{named}/endless": "--max-body-bytes",
        f"{named}/slow": "did not arrive in time",
    }
    for url, words in refusals.items():
        assert words in refusal(server, asking(url))
    assert not hosts[1].asked


def test_a_batch_job_reads_files_too(server, seeing, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.server.running.tune_process", lambda: None)
    (path := tmp_path / "photo.png").write_bytes(PNG)
    urls = [data_url(PNG), str(path), path.as_uri()]
    lines = [{"custom_id": str(n), "method": "POST", "url": CHAT, "body": asking(url)} for n, url in enumerate(urls)]
    (tmp_path / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))
    files = [seeing("qwen3_vl").folder, tmp_path / "in", tmp_path / "out"]
    result = CliRunner().invoke(app, ["batch", *map(str, files), "--device", "cpu", "--threads", "1", "--reproducible"])
    assert result.exit_code == 0, result.output
    texts = [text_of(json.loads(line)["response"]["body"]) for line in (tmp_path / "out").read_text().splitlines()]
    assert texts == [text_of(answer(server, CHAT, asking(urls[0])))] * 3


@pytest.mark.parametrize(("flag", "found"), [("--images", True), ("--no-images", False)])
def test_the_command_lets_transformers_find_pytorch_only_for_images(seeing, flag, found):
    script = """if True:
        import importlib.util, sys
        from shardwise.cli import main, serving
        def report(*_, **__):
            sys.exit(f"{'transformers' in sys.modules} {importlib.util.find_spec('torch') is not None}")
        serving.load_folder, serving.require_packages = report, str
        main()
    """
    result = run(
        [sys.executable, "-c", script, "serve", seeing("qwen3_vl").folder, "--port", 0, "--device", "cpu", flag]
    )
    assert result.stderr.strip() == f"False {found}"


@pytest.mark.usefixtures("exact_convolutions")
def test_ranks_as_processes_serve_images(seeing, hosts, device, tmp_path):
    """The second stage adds features too, which it gets from rank 0."""
    folder, log = seeing("qwen3_vl").folder, tmp_path / "log"
    flags = ["--port", 0, "--name", NAME, "--device", device, "--threads", 1, "--reproducible", "--timeout", 60]
    flags += ["--pp", 2, "--allowed-image-host", hosts[0].name]
    command = list(
        map(str, [warm.python() if device == "cpu" else sys.executable, "-m", "shardwise", "serve", folder, *flags])
    )
    variables = {"OMP_NUM_THREADS": 1, "NVIDIA_TF32_OVERRIDE": 0}
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        ranks = [
            subprocess.Popen(command, env=environment(**own, **variables), stderr=output) for own in job_variables(2)
        ]
        for rank in ranks:
            stack.enter_context(rank)
            stack.callback(rank.kill)
        while not (found := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
            assert all(rank.poll() is None for rank in ranks), log.read_text()
            time.sleep(0.02)
        alone = stack.enter_context(serving(folder, device=device))
        for url in (data_url(PNG + bytes(2**22)), f"http://{hosts[0].name}/photo.png"):
            choices = answer(Client(int(found[1])), CHAT, asking(url, logprobs=True))["choices"]
            assert choices == answer(alone, CHAT, asking(data_url(PNG), logprobs=True))["choices"]
