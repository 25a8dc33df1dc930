"""The server with several clients: limits, departures, a full cache and a failing engine."""

import contextlib
import json
import logging
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import safetensors.torch
import torch

from servers import ENDLESS, JSON, NEVER_ENDS, cache_bytes, serving
from shardwise.server.limits import Limits

pytest_plugins = ["server_fixtures"]

LEFT = "requests_total /v1/completions 499"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(tiny, device, stream):
    with serving(tiny.folder, device=device) as server:
        connection = server.begin(ENDLESS | {"n": 2, "stream": stream})
        assert server.wait_for(sequences_running=2)["kv_pages_used"] > 0
        connection.close()
        metrics = server.wait_until_idle()
    assert metrics["steps_total"] < ENDLESS["max_tokens"]
    assert metrics[LEFT] == 1


def test_a_client_that_leaves_the_queue_is_never_run(tiny):
    with serving(tiny.folder) as server:
        batch = [server.begin(ENDLESS | {"n": 128}) for _ in range(2)]
        server.wait_for(sequences_running=256)
        queued = [server.begin(ENDLESS | {"stream": stream}) for stream in (False, True)]
        server.wait_for(sequences_waiting=2)
        for connection in queued:
            connection.close()
        metrics = server.wait_for(sequences_waiting=0, sequences_running=256, queue_length=256, **{LEFT: 2})
        assert metrics["completion_tokens_total"] == 0
        for connection in batch:
            connection.close()
        server.wait_until_idle()


def test_a_full_queue_refuses_until_it_has_room(tiny):
    with serving(tiny.folder, limits=Limits(queue=3)) as server:
        with pytest.raises(openai.BadRequestError, match="queue holds 3"):
            server.complete(prompt="a", n=4)
        with contextlib.closing(server.begin(ENDLESS | {"n": 2})):
            server.wait_for(sequences_running=2)
            with pytest.raises(openai.RateLimitError) as caught:
                server.complete(prompt="a", n=2)
            assert (caught.value.code, caught.value.response.headers["retry-after"]) == ("queue_full", "1")
            assert len(server.complete(prompt="a").choices) == 1
        server.wait_until_idle()
        assert len(server.complete(prompt="a", n=3).choices) == 3


def test_a_large_body_is_refused_before_it_has_all_arrived(tiny):
    with serving(tiny.folder, limits=Limits(body_bytes=1000)) as server:
        chunks = (b"258\r\n" + b" " * 600 + b"\r\n") * 2
        for headers, start in [({"content-length": "1001"}, b""), ({"transfer-encoding": "chunked"}, chunks)]:
            response, content = server.ask("POST", "/v1/completions", start, JSON | headers)
            assert (response.status, json.loads(content)["error"]["code"]) == (413, "request_too_large")
        body = b'{"prompt": "a"}'.ljust(1000)
        assert server.ask("POST", "/v1/completions", iter([body[:5], body[5:]]))[0].status == 200
        with pytest.raises(openai.APIStatusError, match="limit of 1000 bytes"):
            server.complete(prompt="a" * 5_000_000)


def test_a_client_that_stalls_is_dropped(tiny):
    with serving(tiny.folder, limits=Limits(patience=0.3, reply_bytes=2**31)) as server:
        assert server.ask("POST", "/v1/completions", b"{", JSON | {"content-length": "2"})[0].status == 408

        with contextlib.closing(server.connect()) as unread:
            unread.sock = socket.socket()
            unread.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            unread.sock.connect(("127.0.0.1", server.port))
            unread.request(
                "POST", "/v1/completions", json.dumps(ENDLESS | {"stream": True, "logprobs": 20, "n": 16}), JSON
            )
            server.wait_for(**{LEFT: 1})
            server.wait_until_idle()


def test_a_slow_prompt_holds_up_nobody_else(server, monkeypatch):
    encode, entered, released = server.served.tokenizer.encode, threading.Event(), threading.Event()

    def slow_encode(text, limit):
        if text == "slow":
            entered.set()
            released.wait(60)
        return encode(text, limit=limit)

    monkeypatch.setattr(server.served.tokenizer, "encode", slow_encode)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.complete, prompt="slow")
        assert entered.wait(60)
        assert list(server.complete(prompt="quick", stream=True))[-1].choices[0].finish_reason
        assert not slow.done()
        released.set()
        assert slow.result().usage.prompt_tokens == 4


def test_the_cache_bounds_the_context_and_a_huge_prompt_is_refused_before_its_tokens_are_counted(tiny):
    with serving(tiny.folder, kv_cache_bytes=cache_bytes(tiny, 2)) as server:
        reply = server.chat(messages=[{"role": "user", "content": "Hi"}], **NEVER_ENDS)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (128, "length")

        refusal = r"128 tokens \(all that the server's KV cache holds\), and the prompt's 2500\d+ characters"
        with pytest.raises(openai.BadRequestError, match=refusal):
            server.complete(prompt="word " * 500_000)
        with pytest.raises(openai.BadRequestError, match="characters make more") as caught:
            server.chat(messages=[{"role": "user", "content": "word " * 500_000}])
        assert (caught.value.param, caught.value.code) == ("messages", "context_length_exceeded")


def test_a_seeded_request_is_the_same_whatever_happens_around_it(tiny, device):
    prompt = tiny.prompt(140)

    def ask(server, prompt=prompt):
        options = {"max_tokens": 150, "logprobs": 2, "frequency_penalty": 0.2, "top_p": 0.95, **NEVER_ENDS}
        return server.complete(prompt=prompt, seed=0, **options)

    with serving(tiny.folder, device=device) as server:
        alone, again = ask(server), ask(server)
        assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (alone, again)] == [0, 128]
        assert server.metrics()["prefix_hit_tokens_total"] == 128
        assert again.choices == alone.choices

    with serving(tiny.folder, device=device, tp=2) as server, contextlib.ExitStack() as others:
        for seed in range(32):
            others.enter_context(contextlib.closing(server.begin(ENDLESS | {"prompt": tiny.prompt(1 + seed, seed)})))
        server.wait_for(sequences_running=32)
        assert ask(server).choices == alone.choices
        assert server.metrics()["sequences_running"] >= 32

    with serving(tiny.folder, device=device) as server:
        _, second = ask(server, [tiny.prompt(140, 1), prompt]).choices

    # Both prompts fit in three pages each, and neither can grow to five beside the other. The later one gives way.
    seven_pages = cache_bytes(tiny, 7, device)
    for prefix_cache in (False, True):
        with serving(tiny.folder, device=device, kv_cache_bytes=seven_pages, prefix_cache=prefix_cache) as server:
            _, resumed = ask(server, [tiny.prompt(140, 1), prompt]).choices
            assert server.metrics()["preemptions_total"] > 0
            assert (resumed.text, resumed.logprobs) == (second.text, second.logprobs)


def test_when_the_engine_stops_requests_fail_and_health_says_so(tiny):
    with serving(tiny.folder) as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.complete, **ENDLESS)
        stream = server.complete(stream=True, **ENDLESS)
        server.wait_for(sequences_running=2)
        server.model.close()

        with pytest.raises(openai.APIError, match="model is closed"):
            list(stream)
        for failing in (whole.result, lambda: server.complete(prompt="a", stream=True)):
            with pytest.raises(openai.InternalServerError, match="model is closed") as caught:
                failing()
            assert (caught.value.status_code, caught.value.type) == (503, "server_error")
        response, content = server.ask("GET", "/health")
        assert response.status == 503
        assert "model is closed" in json.loads(content)["error"]["message"]
        server.wait_for(engine_up=0, queue_length=0, **{"requests_total /v1/completions 503": 3})


def test_a_request_that_fails_in_the_engine_fails_alone(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    weights = safetensors.torch.load_file(tiny.folder / "model.safetensors")
    weights["model.embed_tokens.weight"][5] = torch.nan
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with serving(folder) as server:
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.complete(**ENDLESS | {"prompt": [[4], [5]], "logit_bias": {"4": 100}})
        with pytest.raises(openai.APIError, match="NaN"):  # After its first token.
            list(server.complete(prompt=[4], logit_bias={"5": 100}, stream=True))
        assert server.wait_until_idle()["steps_total"] < ENDLESS["max_tokens"]
        assert server.complete(prompt=[4], logit_bias={"4": 100}).choices[0].finish_reason == "length"
        assert server.ask("GET", "/health")[0].status == 200


def test_a_fault_of_the_servers_own_is_logged_without_the_prompt(server, monkeypatch, caplog):
    def broken_encode(text, limit):
        raise KeyError(text)

    monkeypatch.setattr(server.served.tokenizer, "encode", broken_encode)
    prompt = "confidential"
    with caplog.at_level(logging.INFO, "shardwise.server"), pytest.raises(openai.InternalServerError) as caught:
        server.complete(prompt=prompt)
    assert caught.value.code == "internal_error"
    assert "KeyError" in caplog.text
    assert "broken_encode" in caplog.text
    assert prompt not in caplog.text
