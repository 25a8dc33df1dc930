"""Large bodies, large replies and slow connections."""

import contextlib
import http.client
import json
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import JSON, NEVER_ENDS, events, only, serving
from shardwise.server import choices, relay, routes, workers
from shardwise.server.errors import ApiError
from shardwise.server.limits import Limits
from shardwise.server.orders import completion_order
from shardwise.server.parser_process import ParserProcess
from shardwise.server.schema import CompletionBody

pytest_plugins = ["server_fixtures"]

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def padded(fields):
    return json.dumps(fields).encode().ljust(2**17)


@pytest.fixture(scope="module")
def strict(tiny):
    with serving(tiny.folder, limits=Limits(reply_bytes=40_000, patience=0.3)) as server:
        yield server


def test_an_evaluation_harness_may_score_a_full_batch(server):
    body = CompletionBody(prompt=[[5] * 4096] * 128, echo=True, logprobs=1, max_tokens=1, temperature=0.0, seed=1234)
    assert len(completion_order(routes.Context(server.served, Limits()), body).requests) == 128


def test_a_chat_without_a_length_ends_at_the_limit_which_is_near_its_real_size(strict):
    response, content = strict.ask(
        "POST", CHAT, {"messages": HI, "n": 2, "logprobs": True, "top_logprobs": 5} | NEVER_ENDS
    )
    assert response.status == 200
    assert [choice["finish_reason"] for choice in json.loads(content)["choices"]] == ["length"] * 2
    assert 20_000 < len(content) <= 40_000


def test_a_whole_reply_that_outgrows_its_estimate_is_refused(strict):
    fields = {"prompt": "\1" * 100, "echo": True, "max_tokens": 0, "n": 128}  # JSON takes six bytes for each.
    response, content = strict.ask("POST", TEXT, fields)
    assert (response.status, json.loads(content)["error"]["code"]) == (400, "reply_too_large")
    assert strict.ask("POST", TEXT, fields | {"prompt": "a" * 100})[0].status == 200


def test_a_list_of_seeds_gives_one_for_each_prompt(server):
    def texts(prompt, seed):
        return [choice.text for choice in server.complete(prompt=prompt, extra_body={"seed": seed}).choices]

    assert texts(["a", "a"], [3, 4]) == texts("a", 3) + texts("a", 4)
    assert server.ask("POST", TEXT, {"prompt": "a", "seed": [3, 4]})[0].status == 400


def test_a_reply_past_the_limit_costs_no_step(strict):
    fields = {"prompt": "q" * 80, "echo": True, "logprobs": 5, "max_tokens": 0}
    assert 20_000 < len(strict.ask("POST", TEXT, fields | {"n": 2})[1]) <= 40_000
    steps = strict.wait_until_idle()["steps_total"]
    assert strict.ask("POST", TEXT, fields | {"n": 3})[0].status == 400
    assert strict.metrics()["steps_total"] == steps


def test_a_reply_is_the_same_however_finely_its_work_is_cut(server, monkeypatch):
    fields = {"prompt": ['é"\0😀' * 40, "q"], "echo": True, "logprobs": 2, "n": 2, "seed": 0, "max_tokens": 90}
    wanted = json.loads(server.ask("POST", TEXT, fields)[1])["choices"]
    monkeypatch.setattr(choices, "_ECHO_SLICE", 7)
    monkeypatch.setattr(routes, "_WRITE_BYTES", 100)
    monkeypatch.setattr(relay, "_SUBMITTED_IDS", 1)
    monkeypatch.setattr(relay, "_BACKLOG", 1)
    assert json.loads(server.ask("POST", TEXT, fields)[1])["choices"] == wanted
    chunks = [chunk["choices"][0] for chunk in events(server.ask("POST", TEXT, fields | {"stream": True})[1])]
    for choice in wanted:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert [chunk["finish_reason"] for chunk in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        for name, values in choice["logprobs"].items():
            assert [value for chunk in own for value in chunk["logprobs"][name]] == values


def test_a_large_body_is_parsed_in_another_process_to_the_same_effect(server, monkeypatch):
    parts = [{"type": "text", "text": text} for text in "ab"]
    chat = {"messages": [{"role": "user", "content": parts}], "seed": 0, "max_tokens": 9, **only("xyz")}
    requests = [(CHAT, chat), (TEXT, {"prompt": [[1], [2]], "seed": 0}), (TEXT, {"prompt": "a", "stop": [""]})]

    def answers(write):
        replies = [json.loads(server.ask("POST", path, write(fields))[1]) for path, fields in requests]
        return [reply.get("choices") or reply["error"] for reply in replies]

    wanted = answers(json.dumps)
    monkeypatch.delattr(workers, "parse")
    assert answers(padded) == wanted


def test_a_body_of_too_many_lists_is_refused_and_brackets_in_text_do_not_count(server):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"enum": [[]] * 2**18}}}
    assert b"more than 262144 objects and arrays" in server.ask("POST", CHAT, {"messages": HI, "tools": [tool]})[1]
    assert server.ask("POST", TEXT, {"prompt": "a", "user": "[" * 2**19})[0].status == 200


def test_the_parser_starts_again_and_imports_nothing_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "pydantic.py").write_text("raise SystemExit")
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(ParserProcess()) as parser:
        with pytest.raises(ApiError, match="not JSON"):
            parser.parse(CompletionBody, b"{")
        parser._process.kill()
        parser._process.wait()
        assert parser.parse(CompletionBody, b'{"prompt": "a"}').prompt == ["a"]
        parser._process.stdin.close()  # As when the server is killed.
        assert parser._process.wait(60) == 0


def test_large_bodies_keep_no_small_one_waiting(server, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(ParserProcess, "parse", lambda _, *given: released.wait(60) and workers.parse(*given))
    with ThreadPoolExecutor(8) as pool:
        large = [pool.submit(server.ask, "POST", TEXT, padded({"prompt": "a"})) for _ in range(8)]
        server.wait_for(queue_length=8)
        assert server.complete(prompt="a").choices
        assert not any(future.done() for future in large)
        released.set()
        assert {future.result()[0].status for future in large} == {200}


HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
UNENDED = b"GET /health HTTP/1.1\r\nHost: a\r\nX: "
REFUSED = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n"


@pytest.mark.parametrize(("first", "start"), [(None, b""), (None, UNENDED), (HEALTH, UNENDED), (REFUSED, b"{")])
def test_a_connection_that_never_ends_its_request_is_dropped_although_it_drips(strict, first, start):
    with socket.create_connection(("127.0.0.1", strict.port), timeout=60) as connection:
        if first:
            connection.sendall(first)
            with contextlib.closing(http.client.HTTPResponse(connection)) as response:
                response.begin()
                assert response.read()
        connection.sendall(start)
        with contextlib.suppress(ConnectionError):
            for _ in range(1200):
                if select.select([connection], [], [], 0.05)[0]:
                    break
                connection.sendall(b"x" if start else b"")
            assert connection.recv(1) == b""


def test_patience_limits_neither_a_reply_nor_the_silence_after_one(strict, monkeypatch):
    encode = strict.served.tokenizer.encode
    monkeypatch.setattr(strict.served.tokenizer, "encode", lambda text, limit: time.sleep(0.4) or encode(text))
    with contextlib.closing(strict.connect()) as connection:
        for pause in (0, 0.4):
            time.sleep(pause)
            connection.request("POST", TEXT, '{"prompt": "a"}', JSON)
            assert json.load(connection.getresponse())["choices"]
