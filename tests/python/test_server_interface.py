"""The server against OpenAI's API description, in the form of the types that the `openai` package generates from it."""

import json
import shutil
import typing

import openai
import pydantic
import pytest
from openai import types
from openai.types import chat

from servers import CONTEXT, JSON, NAME, VOCABULARY, events, serving
from shardwise.server import chat_schema, schema

pytest_plugins = ["server_fixtures"]

HI = [{"role": "user", "content": "Hi"}]
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
LEAST = {TEXT: {"model": NAME, "prompt": "Hi", "max_tokens": 5}, CHAT: {"model": NAME, "messages": HI, "max_tokens": 5}}


def assert_conforms(kind, document):
    """Every required field is there, every field has its type, and there is no other."""

    def check_no_extras(value):
        if isinstance(value, pydantic.BaseModel):
            assert not value.model_extra
            value = [getattr(value, name) for name in type(value).model_fields]
        for part in value if isinstance(value, list) else []:
            check_no_extras(part)

    check_no_extras(kind.model_validate(document, strict=True))


def error_of(answer, status):
    response, content = answer
    assert (response.status, response.headers["content-type"]) == (status, "application/json"), content
    (error,) = json.loads(content).values()
    assert_conforms(types.ErrorObject, error)
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize(
    ("path", "asking", "whole_type", "chunk_type"),
    [
        (TEXT, {"logprobs": 2}, types.Completion, types.Completion),
        (CHAT, {"logprobs": True, "top_logprobs": 2}, chat.ChatCompletion, chat.ChatCompletionChunk),
    ],
)
def test_replies_have_the_described_shape(server, path, asking, whole_type, chunk_type, logprobs):
    fields = LEAST[path] | {"n": 2, "max_tokens": 200, "seed": 0} | (asking if logprobs else {})
    server.ask("POST", path, fields | {"max_tokens": 1})  # From here on, every reply counts the same cached tokens.
    response, content = server.ask("POST", path, fields)
    whole = json.loads(content)
    assert_conforms(whole_type, whole)
    assert (response.headers["content-type"], response.headers["x-request-id"]) == ("application/json", whole["id"])
    assert all((choice["logprobs"] is not None) == logprobs for choice in whole["choices"])

    for usage in (False, True):
        response, content = server.ask(
            "POST", path, fields | {"stream": True, "stream_options": {"include_usage": usage}}
        )
        assert response.headers["content-type"].startswith("text/event-stream")
        chunks = events(content)
        assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
        counts = [None] * (len(chunks) - 1) + [whole["usage"]] if usage else ["absent"] * len(chunks)
        assert [chunk.get("usage", "absent") for chunk in chunks] == counts
        for chunk in chunks:
            for choice in chunk["choices"] if path == TEXT else []:  # The description has no type for these chunks.
                choice["finish_reason"] = choice["finish_reason"] or "stop"
            assert_conforms(chunk_type, chunk)


def test_models_and_health(server):
    (model,) = server.openai.models.list()
    fields = model.to_dict()
    assert (fields["id"], fields.pop("max_model_len")) == (NAME, CONTEXT)
    assert_conforms(types.Model, fields)
    response, content = server.ask("GET", "/health")
    assert (response.status, json.loads(content)) == (200, {"status": "ok"})


@pytest.mark.parametrize(
    ("ours", "described"),
    [
        (schema.CompletionBody, [types.completion_create_params.CompletionCreateParamsStreaming]),
        (chat_schema.ChatBody, [chat.completion_create_params.CompletionCreateParamsStreaming]),
        (schema.StreamOptions, [chat.ChatCompletionStreamOptionsParam]),
        (chat_schema.Message, typing.get_args(chat.ChatCompletionMessageParam)),
        (chat_schema.FunctionTool, typing.get_args(chat.ChatCompletionToolUnionParam)),
        (chat_schema.Function, [types.shared_params.FunctionDefinition]),
        (chat_schema.Call, typing.get_args(chat.ChatCompletionMessageToolCallUnionParam)),
        (chat_schema.ToolChoice, typing.get_args(chat.ChatCompletionToolChoiceOptionParam)[1:]),
        (chat_schema.TextPart, [chat.ChatCompletionContentPartTextParam]),
        (chat_schema.ImagePart, [chat.ChatCompletionContentPartImageParam]),
    ],
)
def test_every_described_field_is_honoured_ignored_or_refused(ours, described):
    names = {name for kind in described for name in kind.__annotations__}
    assert names
    assert names - {*ours.model_fields, *ours.IGNORED, *ours.LACKING} == set()


def test_neutral_values_and_harmless_fields_change_nothing(server):
    both = {"user": "me", "n": 1, "stop": None, "logit_bias": {}, "top_p": 1, "presence_penalty": 0, "stream": False}
    neutral = {
        TEXT: {"best_of": 1, "suffix": None, "echo": False, "logprobs": None, "stream_options": None},
        CHAT: {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "modalities": ["text"]}
        | {"metadata": {"a": "b"}, "store": False, "service_tier": "auto", "audio": None, "top_logprobs": 0},
    }
    for path, fields in neutral.items():
        plain, full = (server.ask("POST", path, LEAST[path] | {"seed": 0} | more)[1] for more in ({}, both | fields))
        assert json.loads(full)["choices"] == json.loads(plain)["choices"]


def user(**fields):
    return {"messages": [{"role": "user", "content": "Hi", **fields}]}


UNSUPPORTED, INVALID, TOO_LONG = "unsupported_parameter", "invalid_value", "context_length_exceeded"
TOO_LARGE, MISSING = "reply_too_large", "missing_required_parameter"
TOOL, ONE_A = {"type": "function", "function": {"name": "f"}}, {"structured_outputs": {"regex": "a"}}
REFUSALS = [
    (TEXT, {"suffix": "end"}, "suffix", UNSUPPORTED, "leave it out"),
    (TEXT, {"best_of": 3}, "best_of", UNSUPPORTED, "equals n"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].custom", UNSUPPORTED, "leave it out"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function", MISSING, "add it"),
    (CHAT, {"tools": [TOOL, TOOL]}, "tools", INVALID, "f"),
    (CHAT, {"tools": [TOOL]}, None, None, "template"),
    (CHAT, {"tools": [TOOL] * 1025}, "tools", INVALID, "at most 1024"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", INVALID, "tool"),
    (CHAT, {"tool_choice": "any"}, "tool_choice", INVALID, '"required"'),
    (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice.function", MISSING, "add it"),
    (CHAT, {"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "other"}}}, "tool_choice", INVALID, "other"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", MISSING, "add it"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type", INVALID, "json_object"),
    (TEXT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", INVALID, "exactly one"),
    (TEXT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json", INVALID, "EOF"),
    (TEXT, {"response_format": {"type": "json_object"}} | ONE_A, "structured_outputs", INVALID, "only one"),
    (TEXT, ONE_A | {"ignore_eos": True}, "ignore_eos", INVALID, "contradicts structured_outputs.regex"),
    (CHAT, ONE_A | {"min_tokens": 1}, "min_tokens", INVALID, "contradicts structured_outputs.regex"),
    (CHAT, ONE_A | {"continue_final_message": True}, "structured_outputs.regex", INVALID, "cannot continue"),
    (CHAT, {"reasoning_effort": "some"}, "reasoning_effort", INVALID, "'low'"),
    (CHAT, {"min_tokens": 6}, "min_tokens", INVALID, "more than the 5"),
    (TEXT, {"stop_token_ids": [VOCABULARY]}, "stop_token_ids", INVALID, "use ids from 0"),
    (TEXT, {"top_k": -2}, "top_k", INVALID, "-1"),
    (CHAT, {"web_search_options": {}}, "web_search_options", UNSUPPORTED, "leave it out"),
    (CHAT, user(tool_calls=[TOOL | {"id": "a"}]), "messages[0].tool_calls", INVALID, 'role "assistant"'),
    (CHAT, user(content=[{"type": "file", "file": {}}]), "messages[0].content[0].type", "unsupported_value", "file"),
    (TEXT, {"temprature": 1}, "temprature", "unknown_parameter", "did you mean temperature?"),
    (CHAT, {"echo": True}, "echo", "unknown_parameter", "leave it out"),
    (CHAT, {"stream_options": {"x": 1}}, "stream_options.x", "unknown_parameter", "leave it out"),
    (TEXT, {"prompt": None}, "prompt", MISSING, "add it"),
    (CHAT, user(content=None), "messages[0].content", MISSING, "add it"),
    (TEXT, {"prompt": ""}, "prompt", INVALID, "empty"),
    (TEXT, {"prompt": [[1], []]}, "prompt", INVALID, "empty"),
    (TEXT, {"prompt": [1, True]}, "prompt", INVALID, "token ids"),
    (TEXT, {"prompt": [1, VOCABULARY]}, "prompt", INVALID, f"{VOCABULARY}; use ids from 0 to {VOCABULARY - 1}"),
    (TEXT, {"prompt": [-(10**30)], "echo": True, "max_tokens": 0}, "prompt", INVALID, "use ids from 0"),
    (TEXT, {"prompt": ["a"] * 129}, "prompt", INVALID, "at most 128"),
    (TEXT, {"prompt": ["a", "b"], "n": 65}, "n", INVALID, "at most 128"),
    (TEXT, {"n": 129}, "n", INVALID, "n=129 is not valid: it should be less than or equal to 128"),
    (TEXT, {"n": 0}, "n", INVALID, "n=0"),
    (TEXT, {"n": "2"}, "n", INVALID, "integer"),
    (TEXT, {"temperature": 2.5}, "temperature", INVALID, "2.5"),
    (TEXT, {"top_p": -1}, "top_p", INVALID, "-1"),
    (TEXT, {"frequency_penalty": 3}, "frequency_penalty", INVALID, "equal to 2"),
    (TEXT, {"max_tokens": -1}, "max_tokens", INVALID, "-1"),
    (TEXT, {"seed": 2**64}, "seed", INVALID, "less than"),
    (TEXT, {"stream": "yes"}, "stream", INVALID, "boolean"),
    (TEXT, {"logprobs": True}, "logprobs", INVALID, "integer"),
    (TEXT, {"logprobs": 21}, "logprobs", INVALID, "20"),
    (TEXT, {"stop": ["a", ""]}, "stop[1]", INVALID, "at least 1"),
    (TEXT, {"stop": "a" * 9999}, "stop[0]", INVALID, "at most 256"),
    (TEXT, {"stop": ["a"] * 17}, "stop", INVALID, "at most 16"),
    (TEXT, {"logit_bias": {"a": 1}}, "logit_bias", INVALID, '"a" is no token id'),
    (TEXT, {"logit_bias": {"999": 1}}, "logit_bias", INVALID, "999"),
    (TEXT, {"logit_bias": {"9": 101}}, "logit_bias[9]", INVALID, "100"),
    (TEXT, {"repetition_penalty": 1e300}, None, None, "repetition_penalty=inf is out of range"),
    (CHAT, {"messages": []}, "messages", INVALID, "at least 1"),
    (CHAT, {"messages": HI * 8193}, "messages", INVALID, "at most 8192"),
    (CHAT, {"messages": ["Hi"]}, "messages[0]", INVALID, "give an object"),
    (CHAT, user(role="tool"), "messages[0].tool_call_id", MISSING, "add it"),
    (CHAT, user(role="function"), "messages[0].role", INVALID, "'assistant'"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", INVALID, "set logprobs"),
    (CHAT, {"max_completion_tokens": 6}, "max_tokens", INVALID, "only one"),
    (TEXT, {"cache_salt": 1}, "cache_salt", INVALID, "string"),
    (CHAT, {"add_generation_prompt": False}, "add_generation_prompt", UNSUPPORTED, "continue_final_message"),
    (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt", INVALID, "false"),
    (CHAT, {"chat_template_kwargs": []}, "chat_template_kwargs", INVALID, "dictionary"),
    (CHAT, {"chat_template_kwargs": {"a": "b" * 2**16}}, "chat_template_kwargs", INVALID, "at most 65536"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, None, None, "chat_template"),
    (TEXT, {"prompt": "q" * 4000, "echo": True, "logprobs": 20, "n": 128}, None, TOO_LARGE, "lower logprobs, n"),
    (TEXT, {"prompt": "<|turn|>" * 80_000, "echo": True, "n": 128}, None, TOO_LARGE, f"limit is {2**26}"),
    (TEXT, {"max_tokens": 1000, "logprobs": 20, "n": 128, "stream": True}, None, TOO_LARGE, "max_tokens"),
    (CHAT, {"max_tokens": 400, "logprobs": True, "top_logprobs": 20, "n": 128}, None, TOO_LARGE, "top_logprobs"),
    (TEXT, {"max_tokens": CONTEXT}, "prompt", TOO_LONG, f"set max_tokens to {CONTEXT - 2} or less"),
    (TEXT, {"prompt": [1] * CONTEXT}, "prompt", TOO_LONG, f"the prompt has {CONTEXT}"),
]


@pytest.mark.parametrize(("path", "fields", "param", "code", "words"), REFUSALS, ids=[str(r[2]) for r in REFUSALS])
def test_a_refusal_names_the_field_and_the_fix(server, path, fields, param, code, words):
    error = error_of(server.ask("POST", path, LEAST[path] | fields), 400)
    assert (error["type"], error["param"], error["code"]) == ("invalid_request_error", param, code)
    assert words in error["message"]
    assert len(error["message"]) < 250


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000, b"[]", b"null"],
    ids=lambda body: ascii(body[:32]),
)
def test_a_body_that_is_no_json_object(server, body):
    assert error_of(server.ask("POST", TEXT, body), 400)["message"].startswith("the body")


@pytest.mark.parametrize("path", ["/sleep", "/wake_up", "/update_weights", "/v1/load_lora_adapter"])
def test_no_route_changes_the_model(server, path):
    assert error_of(server.ask("POST", path, {}), 404)["code"] == "unknown_url"


def test_errors_of_http_have_the_same_shape(server):
    assert "GET /v1/models" in error_of(server.ask("GET", "/v1/%0d%0a%ff"), 404)["message"]
    assert error_of(server.ask("GET", "/docs"), 404)["code"] == "unknown_url"
    answer = server.ask("GET", TEXT)
    assert f"POST {TEXT}" in error_of(answer, 405)["message"]
    assert answer[0].headers["allow"] == "POST"
    for headers in ({}, {"content-type": "text/plain"}):
        assert "application/json" in error_of(server.ask("POST", TEXT, LEAST[TEXT], headers), 415)["message"]
    assert server.ask("POST", TEXT, LEAST[TEXT], {"content-type": "Application/JSON; charset=utf-8"})[0].status == 200


def test_the_client_raises_what_fits(server):
    with pytest.raises(openai.NotFoundError, match=f"ask for {NAME}") as caught:
        server.chat(model="gpt-4", messages=HI)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    with pytest.raises(openai.BadRequestError, match="suffix"):
        server.complete(prompt="a", suffix="b", stream=True)


def test_an_api_key_guards_all_but_health(tiny):
    with serving(tiny.folder, keys=["sesame"]) as server:
        assert server.complete(prompt="a", max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key="sesam").models.list()
        server.headers = {}
        for wrong in ({}, *({"authorization": value} for value in ("sesame", "Basic sesame", "Bearer ", "Bearer é"))):
            for method, path in [("POST", TEXT), ("GET", "/metrics"), ("GET", "/other")]:
                assert error_of(server.ask(method, path, None, JSON | wrong), 401)["code"] == "invalid_api_key"
        assert server.ask("GET", "/health")[0].status == 200
        assert server.ask("GET", "/metrics", None, {"authorization": "bearer sesame"})[0].status == 200


def test_chat_templates_run_in_a_sandbox(tiny, tmp_path):
    """Each message picks a branch of the template. Outside a sandbox the first would write the file."""
    folder, mark = shutil.copytree(tiny.folder, tmp_path / "model"), tmp_path / "mark"
    branches = {
        "write": f"cycler.__init__.__globals__.__builtins__.open('{mark}', 'w').close()",
        "change": "messages.append(1)",
        "count": "range(10**9) | sum",
        "object": "raise_exception('roles must alternate')",
        "behave": "'fine'",
    }
    tests = [
        f"{{% if messages[0].content == '{name}' %}}{{{{ {code} }}}}{{% endif %}}" for name, code in branches.items()
    ]
    (folder / "chat_template.jinja").write_text("".join(tests))
    with serving(folder) as server:
        for name, words in {"write": "unsafe", "change": "unsafe", "count": "too big", "object": "alternate"}.items():
            with pytest.raises(openai.BadRequestError, match=f"chat template rejects.*{words}"):
                server.chat(**user(content=name))
        assert server.chat(**user(content="behave"), max_tokens=1).usage.prompt_tokens == 4
    assert not mark.exists()


def test_a_model_without_a_template_serves_only_completions(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    with serving(folder) as server:
        assert TEXT in error_of(server.ask("POST", CHAT, LEAST[CHAT]), 400)["message"]
        assert server.ask("POST", TEXT, LEAST[TEXT])[0].status == 200


def test_metrics_count_work_under_labels_that_no_client_chooses(tiny):
    with serving(tiny.folder) as server:
        usage = server.complete(prompt="abc", n=2, seed=0).usage
        for number in range(3):
            server.ask("GET", f"/{number}")
            server.ask("POST", f"{TEXT}?{number}", {"model": str(number), "prompt": "a"})
        metrics = server.metrics()
    requests = {name.partition(" ")[2]: count for name, count in metrics.items() if name.startswith("requests_total")}
    assert requests == {f"{TEXT} 200": 1, f"{TEXT} 404": 3, "other 404": 3}
    assert metrics["prompt_tokens_total"] == usage.prompt_tokens
    assert metrics["completion_tokens_total"] == usage.completion_tokens
    assert [metrics[f"{name}_seconds_count"] for name in ("first_token", "between_tokens", "request")] == [1, 1, 1]
