"""`shardwise serve` as a process: its flags, its log, its signals, and a long run."""

import collections
import contextlib
import json
import random
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from typer.testing import CliRunner

import shardwise
from processes import run
from servers import ENDLESS, JSON, NEVER_ENDS, cache_bytes, command_serving, events, serving, with_files
from shardwise.cli import app
from shardwise.server import running

pytest_plugins = ["server_fixtures"]


def wait_until_logged(log, words):
    while words not in log.read_text():
        time.sleep(0.01)


def test_sigterm_finishes_what_has_begun_and_the_log_holds_no_prompt(tiny, tmp_path):
    log, secret = tmp_path / "log", "confidential"
    with command_serving(tiny.folder, log, "--tp", 2, "--no-prefix-cache", key="sesame open") as server:
        assert server.openai.with_options(api_key="open").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key=secret).models.list()
        replies = [server.chat(messages=[{"role": "user", "content": secret * 9}], max_tokens=4) for _ in range(2)]
        assert replies[1].usage.prompt_tokens_details.cached_tokens == 0
        for path, fields in [("/v1/completions", {"prompt": secret, secret: 1}), (f"/{secret}?{secret}", {})]:
            assert server.ask("POST", path, fields)[0].status in (400, 404)

        # The endless request keeps the server draining for as long as the test needs.
        endless, idle = server.begin(ENDLESS), server.connect()
        idle.connect()
        finite = [server.begin({"prompt": "a", "max_tokens": 3000, "stream": s, **NEVER_ENDS}) for s in (False, True)]
        while server.metrics()["sequences_running"] + log.read_text().count("3000 new") < 3:
            time.sleep(0.005)
        server.process.send_signal(signal.SIGTERM)
        assert idle.sock.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.connect().connect()
        whole, stream = (connection.getresponse().read() for connection in finite)
        assert json.loads(whole)["usage"]["completion_tokens"] == 3000
        assert events(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.poll() is None
        endless.close()
        assert server.process.wait(60) == 0

    assert replies[0].id in log.read_text()
    assert not any(word in log.read_text() for word in (secret, "sesame", "Traceback"))


def test_a_second_signal_ends_the_server_at_once(tiny, tmp_path):
    with command_serving(tiny.folder, tmp_path / "log") as server, contextlib.closing(server.begin(ENDLESS)):
        server.wait_for(sequences_running=1)
        server.process.send_signal(signal.SIGINT)
        wait_until_logged(tmp_path / "log", "a second signal")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == -signal.SIGINT


def mixed_requests(tiny):
    """Some share prefixes, and the longest fill a quarter of the cache."""
    choose, requests = random.Random(0), []
    for seed in range(100):
        fields = {"seed": seed, "max_tokens": choose.randint(1, 40), "n": choose.choice([1, 1, 2])}
        fields |= choose.choice([{}, {"stop": ["a", "bc"]}, {"presence_penalty": 1}, {"temperature": 0}])
        if seed % 3:
            prompt = tiny.prompt(choose.choice([1, 50, 120]), seed % 4) + tiny.prompt(choose.randint(1, 30), seed)
            fields |= {"prompt": prompt} | choose.choice([{}, {}, {"logprobs": 1}, {"logprobs": 0, "echo": True}])
        else:
            fields["messages"] = [{"role": "user", "content": "é" * choose.randint(1, 60)}]
        requests.append(("/v1/completions" if seed % 3 else "/v1/chat/completions", fields))
    return requests


def texts_of(documents):
    texts = collections.defaultdict(str)
    for choice in (choice for document in documents for choice in document["choices"]):
        texts[choice["index"]] += (
            choice["text"] if "text" in choice else choice.get("delta", choice.get("message"))["content"]
        )
    return texts


def test_a_soak_of_mixed_requests_in_a_small_cache(tiny, tmp_path):
    requests, log = mixed_requests(tiny), tmp_path / "log"
    malformed = [b'{"prompt": ', b'{"prompt": [999]}', b'{"prompt": "a", "max_tokens": 9999}', b'{"prompt": 1}']

    def ask(connection, path, body):
        connection.request("POST", path, body, JSON)
        response = connection.getresponse()
        return response.status, response.read()

    def client(numbers):
        with contextlib.closing(server.connect()) as connection:
            for number in numbers:
                choose = random.Random(number)
                index, stream = choose.randrange(len(requests)), choose.random() < 0.5
                if number % 10 == 0:
                    assert ask(connection, "/v1/completions", choose.choice(malformed))[0] == 400
                elif number % 10 == 1:
                    with contextlib.closing(server.begin(ENDLESS | {"max_tokens": 700, "stream": stream})) as leaving:
                        assert not stream or leaving.getresponse().readline().startswith(b"data: ")
                else:
                    path, fields = requests[index]
                    status, content = ask(connection, path, json.dumps(fields | {"stream": stream}))
                    assert status == 200, content
                    assert texts_of(events(content) if stream else [json.loads(content)]) == expected[index]

    def soak(first, end, clients=31):
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(client, (range(first + offset, end, clients) for offset in range(clients))))
        return server.wait_until_idle()

    with command_serving(tiny.folder, log, "--reproducible", "--kv-cache-bytes", cache_bytes(tiny, 12)) as server:
        expected = [texts_of([json.loads(server.ask("POST", *request)[1])]) for request in requests]
        warm, last = soak(0, 1500), soak(1500, 5000)

    assert last["kv_pages_cached"] <= last["kv_pages_capacity"] == 12
    assert last["preemptions_total"] > 0
    assert last["prefix_hit_tokens_total"] > 0
    assert last["requests_total /v1/completions 400"] == 500
    assert last["requests_total /v1/completions 499"] > 250  # A few end before the server learns of the departure.
    # A leak of 600 bytes a request would break this bound.
    assert last["process_resident_memory_bytes"] - warm["process_resident_memory_bytes"] < 2 * 2**20
    assert "Traceback" not in log.read_text()


def failure(*arguments, **variables):
    error = CliRunner().invoke(app, ["serve", *map(str, arguments)], env=variables).exception
    assert isinstance(error, shardwise.Error)
    return str(error)


def test_mistakes_show_before_the_model_loads(monkeypatch):
    assert "--tp 3 differs from the 2 ranks" in failure("model", "--tp", 3, RANK="0", WORLD_SIZE="2")
    assert "SHARDWISE_API_KEY is empty" in failure("model", SHARDWISE_API_KEY="")
    assert "--api-key holds a space" in failure("model", "--api-key", "a b", SHARDWISE_API_KEY="fine")
    assert "--api-key is empty" in failure("model", "--api-key", "fine", "--api-key", "")
    assert "is no origin" in failure("model", "--allowed-origin", "localhost:3000")
    assert "is no origin" in failure("model", "--allowed-origin", "https://example.com/app")
    assert "contradicts" in failure("model", "--share-prefix-cache", "--no-prefix-cache")
    with socket.create_server(("127.0.0.1", 0)) as listening, running.bind("127.0.0.1", 0) as loading:
        for taken in (listening, loading):
            assert "already in use" in failure("model", "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert 'pip install "shardwise[serve]"' in failure("model")


def test_a_port_can_be_taken_again_at_once(tiny):
    with serving(tiny.folder) as client:
        port = client.port
        assert client.ask("GET", "/health", headers={"connection": "close"})[0].status == 200
    with running.bind("127.0.0.1", port) as listener:
        listener.listen()
        assert listener.getsockname()[1] == port


def test_an_open_address_without_a_key_warns_and_a_tokenizer_is_needed(reference):
    with pytest.warns(UserWarning, match="anyone who can reach 0.0.0.0"):  # It never gets as far as listening.
        message = failure(reference("gpt2").folder, "--host", "0.0.0.0", "--port", 0, "--device", "cpu")
    assert "has no tokenizer" in message


def test_flags_reach_the_server_and_a_lacking_setting_stops_it_until_switched_off(tiny, tmp_path, monkeypatch):
    folder = with_files(tiny, tmp_path, generation={"num_beams": 4, "top_k": 3})
    flags = [folder, "--port", 0, "--device", "cpu", "--threads", 1]
    assert all(words in failure(*flags) for words in ("num_beams=4", "--generation-config"))
    assert "did you mean num" in failure(*flags, "--generation-config", '{"num_return_sequence": 1}')
    assert "each request's fields" in failure(*flags, "--generation-config", '{"max_new_tokens": 1}')

    def stop_before_serving(served, _, limits, access):
        assert (served.defaults, limits.reply_bytes) == ({"top_k": 3, "top_p": 0.5}, 99)
        assert (served.context, access.origins) == (50, ["https://example.com", "http://localhost:3000"])
        for key in (b"one", b"two"):
            scope = {"headers": [(b"authorization", b"Bearer " + key)], "client": ("127.0.0.1", 1)}
            access.check_key(scope, "/v1/models")
            assert access.identify(scope) == ()
        raise shardwise.Error("all arrived")

    monkeypatch.setattr(running, "Server", stop_before_serving)
    flags += ["--generation-config", '{"num_beams": 1, "top_p": 0.5}', "--max-reply-bytes", 99, "--share-prefix-cache"]
    flags += ["--allowed-origin", "https://Example.com:443/", "--allowed-origin", "http://localhost:3000"]
    flags += ["--max-model-len", 50]
    assert failure(*flags, "--api-key", "one", "--api-key", "two") == "all arrived"


def test_other_commands_do_not_import_the_servers_packages():
    slow = {"fastapi", "uvicorn", "starlette", "pydantic", "llguidance"}
    check = f"import sys, shardwise.cli; assert not {slow} & set(sys.modules)"
    assert run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize(
    ("more", "figures"),
    [([], ["between_tokens_ms: median", "cached_tokens 992"]), (["--schema"], ["schema_cost_percent"])],
)
def test_the_benchmark_runs_a_shape_with_random_weights(more, figures):
    script = "import sys; sys.modules['torch'] = None; import serving; serving.SHAPES['small'] = {}; serving.main()"
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    flags = ["small", "--threads", 1, "--clients", 4, "--new-tokens", 50, "--repeats", 1, *more]
    command = [sys.executable, "-c", script.format(("llama", sizes | {"vocab_size": 2000})), *flags]
    result = run(command, cwd=Path(__file__).parents[2] / "benchmarks")
    assert result.returncode == 0, result.stderr
    assert all(figure in result.stdout for figure in figures)
