"""What every route must have. The routes are read from the app, so a new one is tested without a word here."""

import contextlib
import json

import openai
import pytest

import embedders
from servers import CONTEXT, END, ENDLESS, JSON, NAME, Client, serving, tokenizer
from shardwise.errors import ConfigError
from shardwise.server.access import Access
from shardwise.server.app import make_app
from shardwise.server.limits import Limits
from shardwise.server.running import in_background
from shardwise.server.served import ServedModel

pytest_plugins = ["server_fixtures"]

KEYS, PAGE, BODY_BYTES = ["first", "second", "third"], "http://localhost:3000", 2**17
HI = [{"role": "user", "content": "Hi"}]


def generating(path, text, tokens):
    """A route that generates must be listed here."""
    messages = [{"role": "user", "content": text}]
    fields = {
        "/v1/completions": {"prompt": text, "max_tokens": tokens},
        "/v1/chat/completions": {"messages": messages, "max_tokens": tokens},
        "/v1/responses": {"input": text, "max_output_tokens": tokens},
        "/v1/messages": {"messages": messages, "max_tokens": tokens},
    }
    return {"model": NAME, **fields[path]}


@pytest.fixture(scope="module")
def guarded(tiny):
    """Its replies never end by themselves."""
    limits = Limits(body_bytes=BODY_BYTES, queue=1)
    with serving(tiny.folder, keys=KEYS, origins=[PAGE], limits=limits, changes={"suppress_tokens": [END]}) as server:
        yield server


@pytest.fixture(scope="module")
def routes(guarded):
    found = make_app(guarded.served, Limits(), Access()).routes
    return [("POST" if "POST" in route.methods else "GET", route.path.replace("{id:path}", NAME)) for route in found]


@pytest.fixture(scope="module")
def posts(routes):
    return [path for method, path in routes if method == "POST"]


@pytest.fixture(scope="module")
def generating_paths(guarded):
    endpoints = [route.endpoint for route in make_app(guarded.served, Limits(), Access()).routes]
    paths = [each.route.path for each in endpoints if hasattr(each, "route") and each.route.generates]
    paths = [path for path in paths if not path.endswith("/count_tokens")]
    assert len(paths) >= 2
    return paths


def status_of(answer):
    response, content = answer
    assert response.status == 200 or json.loads(content)["error"]["message"]
    return response.status


def test_every_route_but_health_needs_a_key_in_either_header(guarded, routes):
    stranger = Client(guarded.port)
    wrong = [{}, {"authorization": "Bearer firs"}, {"x-api-key": "firs"}, {"x-api-key": ""}]
    right = [{"authorization": "Bearer first"}, {"x-api-key": "first"}, {"x-api-key": "first", **wrong[1]}]
    assert len(routes) >= 8
    for method, path in routes:
        body, admitted = ({"unknown": 1}, 400) if method == "POST" else (None, 200)
        statuses = [status_of(stranger.ask(method, path, body, JSON | key)) for key in wrong + right]
        assert statuses == [200 if path == "/health" else 401] * len(wrong) + [admitted] * len(right), path
    assert status_of(stranger.ask("GET", "/metrics", None, {"x-api-key": "second"})) == 403


def test_every_post_limits_its_body_and_takes_only_json(guarded, posts):
    for path in posts:
        assert status_of(guarded.ask("POST", path, None, JSON | {"content-length": str(BODY_BYTES + 1)})) == 413, path
        assert status_of(guarded.ask("POST", path, iter([b" " * BODY_BYTES, b"{}"]))) == 413, path
        assert status_of(guarded.ask("POST", path, b"{}", {"content-type": "text/plain"})) == 415, path
        for size in (0, BODY_BYTES):  # The larger goes to the parser's process.
            for body, words in [(b'{"unknown": 1}', b"unknown"), (b'{"a":' * 300, b"nested more than")]:
                response, content = guarded.ask("POST", path, body.ljust(size))
                assert (response.status, words in content) == (400, True), (path, content)


def test_every_post_waits_in_the_one_queue_and_is_counted(guarded, posts):
    with contextlib.closing(guarded.begin(ENDLESS)):
        guarded.wait_for(sequences_running=1)
        assert [status_of(guarded.ask("POST", path, {})) for path in posts] == [429] * len(posts)
    metrics = guarded.wait_until_idle()
    assert [metrics[f"requests_total {path} 429"] for path in posts] == [1] * len(posts)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_any_route_frees_its_place(guarded, generating_paths, stream):
    for path in generating_paths:
        with contextlib.closing(guarded.begin(generating(path, "a", CONTEXT - 100) | {"stream": stream}, path)):
            guarded.wait_for(sequences_running=1)
        assert guarded.wait_until_idle()[f"requests_total {path} 499"] >= 1


def test_every_route_keeps_each_keys_prefixes_apart(guarded, generating_paths):
    stranger = Client(guarded.port)

    def finds_prefix(path, headers):
        before = guarded.wait_until_idle()["prefix_hit_tokens_total"]
        assert status_of(stranger.ask("POST", path, generating(path, f"{path} is secret. " * 6, 16), headers)) == 200
        return guarded.wait_until_idle()["prefix_hit_tokens_total"] > before

    keys = [{"authorization": "Bearer first"}, {"x-api-key": "second"}, {"x-api-key": "third"}]
    for path in generating_paths:
        assert [finds_prefix(path, JSON | key) for key in keys * 2] == [False] * 3 + [True] * 3, path


def test_a_model_that_embeds_refuses_to_generate_and_names_its_route(generating_paths, tmp_path):
    embedders.save_model(tmp_path)
    with serving(embedders.save_modules(tmp_path, embedders.MEAN)) as server:
        for path in generating_paths:
            response, content = server.ask("POST", path, generating(path, "a", 16))
            assert (response.status, b"embeds text and generates none; use /v1/embeddings" in content) == (400, True)
        with pytest.raises(ConfigError, match="--generation-config has no effect"):
            ServedModel(server.model, NAME, {"top_k": 1})


def allowed_origin(client, method, path, origin, **headers):
    response, _ = client.ask(method, path, None, {"origin": origin, **headers})
    return response.status, response.headers.get("access-control-allow-origin")


def test_only_the_allowed_page_may_call_and_it_can_read_errors(guarded, routes, server):
    stranger = Client(guarded.port)
    for method, path in routes:
        asking = {"access-control-request-method": method, "access-control-request-headers": "authorization"}
        assert allowed_origin(stranger, "OPTIONS", path, PAGE, **asking) == (200, PAGE)
        assert allowed_origin(stranger, "OPTIONS", path, "http://localhost:3001", **asking) == (400, None)
        assert allowed_origin(server, "OPTIONS", path, PAGE, **asking) == (405, None)
        assert allowed_origin(stranger, method, path, PAGE) == (200 if path == "/health" else 401, PAGE)
    assert allowed_origin(guarded, "GET", "/v1/models", "http://localhost:3001") == (200, None)
    assert allowed_origin(server, "GET", "/v1/models", PAGE) == (200, None)


def test_a_model_is_found_by_a_name_with_slashes_and_has_the_chosen_context(server):
    with in_background(ServedModel(server.model, "maker/model", max_context=40), Limits()) as running:
        client = Client(running.port)
        with client.openai:
            assert client.openai.models.retrieve("maker/model").max_model_len == 40
            assert client.ask("GET", "/v1/models/maker/model")[0].status == 200
            with pytest.raises(openai.NotFoundError, match="ask for maker/model"):
                client.openai.models.retrieve("maker")
            assert (
                client.chat(model="maker/model", messages=HI, extra_body={"ignore_eos": True}).usage.total_tokens == 40
            )
            with pytest.raises(openai.BadRequestError, match=r"40 tokens \(the server's --max-model-len"):
                client.complete(model="maker/model", prompt="a", max_tokens=40)
            assert client.metrics()["requests_total /v1/models/{id} 200"] == 2
    with pytest.raises(ConfigError, match=f"--max-model-len {CONTEXT + 1} is more than the {CONTEXT}"):
        ServedModel(server.model, NAME, max_context=CONTEXT + 1)


def post(server, path, **fields):
    return json.loads(server.ask("POST", path, fields)[1])


def test_tokenize_gives_the_ids_that_a_request_would_run_and_detokenize_undoes_it(server):
    words, text = tokenizer(), "héllo <|turn|> 😀"
    ids = words.encode(text)
    names = words.convert_ids_to_tokens(ids)
    wanted = {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": names}
    assert post(server, "/tokenize", model=NAME, prompt=text, return_token_strs=True) == wanted
    assert post(server, "/detokenize", tokens=ids) == {"prompt": text}
    chat = post(server, "/tokenize", messages=HI)
    assert chat["tokens"] == words.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    assert chat["count"] == server.chat(messages=HI, max_tokens=1).usage.prompt_tokens
    assert post(server, "/tokenize", prompt="q" * (CONTEXT + 1))["count"] == CONTEXT + 1


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "model"),
        ("/tokenize", {"prompt": "q" * 2**19}, "prompt"),
        ("/tokenize", {"messages": HI, "add_special_tokens": True}, "add_special_tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
        ("/detokenize", {"tokens": [1] * (2**18 + 1)}, "tokens"),
    ],
)
def test_tokenizing_refuses_by_name(server, path, fields, param):
    assert post(server, path, **fields)["error"]["param"] == param


def test_vllms_fields_choose_where_a_reply_ends(server):
    def reply(token, **fields):
        answer = server.chat(messages=HI, max_tokens=5, logit_bias={str(token): 100}, extra_body=fields)
        return answer.choices[0].finish_reason, answer.usage.completion_tokens, answer.choices[0].message.content

    (letter,) = tokenizer().encode("x")
    assert reply(END) == ("stop", 1, "")
    assert reply(END, ignore_eos=True) == ("length", 5, "")
    assert reply(END, min_tokens=3, temperature=0)[:2] == ("stop", 4)
    assert reply(letter, top_k=-1) == ("length", 5, "xxxxx")
    assert reply(letter, stop_token_ids=[letter], ignore_eos=True) == ("stop", 1, "")
    assert reply(letter, stop_token_ids=[letter], min_tokens=2, temperature=0)[:2] == ("stop", 3)
