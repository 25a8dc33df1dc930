"""Anthropic's Messages interface, on a model that is scripted to reason and to call tools."""

import json
import typing

import anthropic
import jsonschema
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

import scripted
from dialects import ANSWER, CITY, PLACE, SCRIPTS, THOUGHT, Place, anthropic_client, check_type, post, without
from servers import NAME, serving
from shardwise.server.limits import Limits

pytest_plugins = ["dialect_fixtures", "server_fixtures"]

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
WEATHER = {"name": "get_weather", "description": "The weather.", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}}
EVENTS = {
    typing.get_args(kind.model_fields["type"].annotation)[0]: kind
    for kind in typing.get_args(typing.get_args(RawMessageStreamEvent)[0])
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def assembled(events):
    start, *middle, delta, stop = [check_type(EVENTS[event["type"]], event) for event in events]
    assert [start["type"], delta["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"]
    message, block = start["message"], None
    assert (message["content"], message["stop_reason"]) == ([], None)
    assert message["usage"]["input_tokens"] == delta["usage"]["input_tokens"]
    for event in middle:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            ((name, more),) = without({"type"}, event["delta"]).items()
            block[name] = block.get(name, "") + more
        else:
            if block["type"] == "tool_use":
                block["input"] = json.loads(block.pop("partial_json"))
            message["content"].append(block)
            block = None
    assert block is None
    return message | delta["delta"] | {"usage": delta["usage"]}


def prompt_tokens(message):
    return message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]


def answer(server, messages, **fields):
    """The message, which must be well formed, the same when it is streamed, and as long as was counted."""
    messages = [user(messages)] if isinstance(messages, str) else messages
    body = {"model": NAME, "messages": messages, "max_tokens": 300, "temperature": 0, **fields}
    whole = check_type(Message, post(server, PATH, body))
    streamed = assembled(post(server, PATH, body | {"stream": True}))
    varying = {"id", "input_tokens", "cache_read_input_tokens"}
    assert without(varying, streamed) == without(varying, whole)
    counted = {name: body[name] for name in body.keys() - {"max_tokens", "temperature", "stop_sequences"}}
    count = check_type(MessageTokensCount, post(server, COUNT, counted))
    assert count["input_tokens"] == prompt_tokens(whole) == prompt_tokens(streamed)
    return whole


def outline(message):
    return [(b["name"], b["input"]) if "name" in b else (b["type"], b[b["type"]]) for b in message["content"]]


def test_text_ends_its_turn(agent_server):
    message = answer(agent_server, "Hello", system="Be brief.")
    assert (outline(message), message["stop_reason"], message["stop_sequence"]) == (
        [("text", ANSWER)],
        "end_turn",
        None,
    )
    assert message["usage"]["output_tokens"] == len(ANSWER.encode()) + 1


def test_thinking_and_calls_are_blocks_in_the_models_order(agent_server):
    message = answer(agent_server, "Paris", tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 1024})
    assert outline(message) == [("thinking", THOUGHT), ("get_weather", {"city": "Lyon"})]
    assert message["stop_reason"] == "tool_use"
    assert 0 < message["usage"]["output_tokens_details"]["thinking_tokens"] < message["usage"]["output_tokens"]
    message = answer(agent_server, "Both", tools=[WEATHER])
    assert outline(message) == [("text", "One moment."), *[("get_weather", {"city": c}) for c in ("Oslo", "Rome")]]


def test_the_numbers_of_a_call_keep_their_digits(agent_server):
    _, content = agent_server.ask("POST", PATH, {"messages": [user("Huge")], "tools": [WEATHER], "max_tokens": 300})
    assert json.loads(content, parse_float=str)["content"][0]["input"] == {"é": ["1e999", "0.12345678901234567891"]}


def test_a_call_that_does_not_parse_comes_back_as_text(agent_server):
    message = answer(agent_server, "Broken", tools=[WEATHER])
    assert (outline(message), message["stop_reason"]) == ([("text", SCRIPTS["Broken"])], "end_turn")


def test_a_stop_sequence_is_cut_and_named(agent_server):
    message = answer(agent_server, "Hello", stop_sequences=["Enjoy", "☀", "never"])
    assert outline(message) == [("text", ANSWER.partition("☀")[0])]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "☀")


@pytest.mark.parametrize("limit", [0, 5])
def test_the_limit_on_tokens_is_the_reason_to_stop(agent_server, limit):
    message = answer(agent_server, "Hello", max_tokens=limit)
    assert (outline(message), message["stop_reason"]) == ([("text", ANSWER[:limit])][:limit], "max_tokens")


def test_a_reply_gets_what_room_the_context_has_and_a_count_needs_none(agent_server, monkeypatch):
    monkeypatch.setattr(agent_server.served, "context", 40)
    message = answer(agent_server, "Hello", max_tokens=64000)
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert prompt_tokens(message) + message["usage"]["output_tokens"] == 40
    assert post(agent_server, COUNT, {"messages": [user("a" * 5000)]})["input_tokens"] > 5000


@pytest.mark.parametrize(
    ("cue", "fields", "names"),
    [
        ("Paris", {"tool_choice": {"type": "none"}}, []),
        ("Both", {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, ["get_weather"]),
        ("Misfit", {"tool_choice": {"type": "any"}, "tools": [WEATHER]}, ["get_weather"]),
        ("Misfit", {"tools": [WEATHER | {"strict": True}]}, ["get_weather"]),
        ("Paris", {"tool_choice": {"type": "tool", "name": "clock"}}, ["clock"]),
    ],
)
def test_the_choice_of_tools_overrules_the_model(agent_server, cue, fields, names):
    message = answer(agent_server, cue, **{"tools": [WEATHER, CLOCK], **fields})
    calls = [block for block in message["content"] if block["type"] == "tool_use"]
    assert [call["name"] for call in calls] == names
    for call in calls:
        jsonschema.validate(call["input"], CLOCK["input_schema"] if names == ["clock"] else CITY)


def test_the_client_parses_a_message_and_runs_tools(agent_server):
    asked = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather."""
        asked.append(city)
        return "sunny"

    fields = {"model": NAME, "max_tokens": 300}
    with anthropic_client(agent_server) as client:
        plan = fields | {"messages": [user("Plan")], "output_format": Place}
        assert client.messages.parse(**plan).parsed_output == Place(**PLACE)
        with client.messages.stream(**plan) as stream:
            parsed = stream.get_final_message()
        assert parsed.parsed_output == Place(**PLACE)
        again = [user("Plan"), assistant(parsed.content), user("Hello")]
        assert client.messages.create(**fields, messages=again).content[0].text == ANSWER
        for cue, stream in (("Paris", True), ("Both", False)):
            runner = client.beta.messages.tool_runner(
                **fields, messages=[user(cue)], tools=[get_weather], stream=stream
            )
            assert runner.until_done().content[0].text == ANSWER
    assert sorted(asked) == ["Lyon", "Oslo", "Rome"]


def test_a_format_binds_the_text_but_not_the_thinking(agent_server):
    message = answer(agent_server, "Ponder", output_config={"format": {"type": "json_schema", "schema": CITY}})
    thought, (_, text) = outline(message)
    assert thought == ("thinking", THOUGHT)
    jsonschema.validate(json.loads(text), CITY)


def test_disabled_thinking_reaches_the_template(agent_server, prompts):
    for kind in ("disabled", "adaptive"):
        post(agent_server, COUNT, {"messages": [user("Hello")], "thinking": {"type": kind}})
    assert ["</think>" in prompt for prompt in prompts] == [True, False]


def test_a_last_message_of_the_assistant_is_continued(server):
    messages = [user("Count."), assistant("One, two")]
    chat = server.chat(messages=messages, max_tokens=12, temperature=0, extra_body={"continue_final_message": True})
    message = answer(server, messages, max_tokens=12)
    assert outline(message) == [("text", chat.choices[0].message.content)]
    assert prompt_tokens(message) == chat.usage.prompt_tokens
    unfilled = [answer(server, given, max_tokens=12) for given in ([messages[0]], [messages[0], assistant("")])]
    assert outline(unfilled[0]) == outline(unfilled[1]) != outline(message)


def test_a_loop_in_the_shape_of_claude_codes_keeps_omitted_thinking_and_its_cached_prefix(agent_server, prompts):
    def system(stamp):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={stamp};"}
        return [header, {"type": "text", "text": "You write code.", "cache_control": {"type": "ephemeral"}}]

    fields = {"max_tokens": 64000, "tools": [WEATHER | {"input_examples": [{"city": "Graz"}]}]}
    fields |= {"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"}}
    fields |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    fields |= {"metadata": {"user_id": '{"session_id": "1"}'}}
    first = answer(agent_server, "Paris", system=system(1), **fields)
    assert outline(first) == [("thinking", ""), ("get_weather", {"city": "Lyon"})]
    assert first["usage"]["cache_read_input_tokens"] == 0
    result = {"type": "tool_result", "tool_use_id": first["content"][1]["id"], "content": "no sky", "is_error": True}
    messages = [user("Paris"), assistant(first["content"]), user([{"type": "text", "text": "Hello"}, result])]
    messages.append({"role": "system", "content": [{"type": "text", "text": "On Linux."}]})
    second = answer(agent_server, messages, system=system(2), **fields)
    assert outline(second) == [("text", ANSWER)]
    assert second["usage"]["cache_read_input_tokens"] > 0
    places = [prompts[-1].index(text) for text in ("Graz", THOUGHT, "Error: no sky", "Hello", "On Linux.")]
    assert places == sorted(places)
    other = answer(agent_server, messages, system=system(2), **fields | {"metadata": {"user_id": "another"}})
    assert other["usage"]["cache_read_input_tokens"] == 0


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
CALL = {"type": "tool_use", "id": "c", "name": "get_weather", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c"}
ODD_FORMAT = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"messages": []}, "messages=[]"),
        ({"messages": [assistant("")]}, "messages"),
        ({"messages": [user([IMAGE])]}, "messages holds an image"),
        ({"messages": [user([{"type": "document"}])]}, "send its content as text"),
        ({"messages": [user([RESULT | {"content": [IMAGE]}])]}, "messages holds an image"),
        ({"messages": [user([{"text": "Hello"}])]}, "messages[0].content[0].type is missing"),
        ({"messages": [user([CALL])]}, 'messages[0].content[0] is a tool_use block; move it to the role "assistant"'),
        ({"messages": [user("Paris"), assistant([CALL])]}, "tool_result"),
        ({"messages": [assistant([{"type": "thinking", "thinking": "", "signature": "shardwise.?"}])]}, "signature"),
        ({"messages": [user([{"type": "text", "text": ""}] * 8000)] * 5}, "holds 40000 blocks"),
        ({"messages": [user("a" * scripted.CONTEXT)]}, "prompt is too long"),
        ({"system": [IMAGE]}, "system[0].type"),
        ({"stop_sequences": [""]}, "stop_sequences[0]"),
        ({"stop": ["a"]}, "stop is not a field"),
        ({"temperature": 1.5}, "temperature=1.5"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 'tools[0].type is "web_search_20250305"'),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is missing"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is missing"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"output_config": {"format": ODD_FORMAT}}, "output_config.format.schema"),
        (
            {"messages": [user("Plan"), assistant("{")], "output_format": ODD_FORMAT | {"schema": CITY}},
            "cannot continue",
        ),
        ({"output_format": ODD_FORMAT}, "output_format.schema"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management is not supported"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
    ],
)
def test_a_refusal_names_the_field(agent_server, fields, words):
    response, content = agent_server.ask("POST", PATH, {"messages": [user("Hello")], "max_tokens": 5, **fields})
    assert response.status == 400, content
    error = check_type(ErrorResponse, json.loads(content))["error"]
    assert error["type"] == "invalid_request_error"
    assert words in error["message"]


def test_errors_from_before_the_route_have_anthropics_shape(agent_folder):
    fields = {"model": NAME, "messages": [user("Hello")]}
    cases = [
        ("wrong", {}, "authentication_error"),
        ("right", {"model": "other"}, "not_found_error"),
        ("right", {"system": "a" * 1000}, "request_too_large"),
    ]
    with serving(agent_folder, keys=["right"], limits=Limits(body_bytes=1000)) as server:
        for key, changes, kind in cases:
            with anthropic_client(server, key) as client:
                for ask, more in ((client.messages.create, {"max_tokens": 1}), (client.messages.count_tokens, {})):
                    with pytest.raises(anthropic.APIStatusError) as caught:
                        ask(**fields | changes | more)
                    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
