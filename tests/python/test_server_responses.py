"""OpenAI's Responses interface, on a model that is scripted to reason and to call tools."""

import json
import typing

import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from dialects import ANSWER, CITY, PLACE, SCRIPTS, THOUGHT, Place, check_type, post, without
from servers import NAME

pytest_plugins = ["dialect_fixtures"]

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "get_weather", "description": "The weather.", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object", "additionalProperties": False}}
LOGPROBS = {"include": ["message.output_text.logprobs"]}
EVENTS = {
    typing.get_args(kind.model_fields["type"].annotation)[0]: kind
    for kind in typing.get_args(typing.get_args(ResponseStreamEvent)[0])
}
TEXT_STEPS = ["content_part.added", "{}.delta", "{}.done", "content_part.done"]
STEPS = {
    "message": [step.format("output_text") for step in TEXT_STEPS],
    "reasoning": [step.format("reasoning_text") for step in TEXT_STEPS],
    "function_call": ["function_call_arguments.delta", "function_call_arguments.done"],
}


def check_item(item, events):
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert list(dict.fromkeys(kinds)) == ["output_item.added", *STEPS[item["type"]], "output_item.done"]
    assert {event["item_id"] for event in events[1:-1]} == {events[0]["item"]["id"]} == {item["id"]}
    assert events[-1]["item"] == item
    deltas = [event for event in events if "delta" in event]
    part = item["content"][0] if "content" in item else {"text": item["arguments"]}
    assert "".join(event["delta"] for event in deltas) == part["text"]
    assert [entry for event in deltas for entry in event.get("logprobs", [])] == part.get("logprobs", [])


def streamed(server, body):
    events = post(server, PATH, body | {"stream": True})
    for number, event in enumerate(events):
        check_type(EVENTS[event["type"]], event, beyond={"store", "bytes"})
        assert event["sequence_number"] == number
    created, started, *middle, last = events
    response = last["response"]
    assert [created["type"], started["type"]] == ["response.created", "response.in_progress"]
    assert (created["response"]["id"], created["response"]["output"]) == (response["id"], [])
    assert last["type"] == f"response.{response['status']}"
    indices = [event["output_index"] for event in middle]
    assert indices == sorted(indices)
    assert indices[-1] == len(response["output"]) - 1
    for index, item in enumerate(response["output"]):
        check_item(item, [event for event in middle if event["output_index"] == index])
    return response


def respond(server, given, **fields):
    """The response, which must be well formed and the same when it is streamed."""
    body = {"model": NAME, "input": given, "temperature": 0, **fields}
    whole = check_type(Response, post(server, PATH, body), beyond={"store"})
    varying = {"id", "call_id", "created_at", "completed_at", "cached_tokens"}
    assert without(varying, streamed(server, body)) == without(varying, whole)
    return whole


def outline(response):
    return [
        (item["name"], json.loads(item["arguments"])) if "name" in item else (item["type"], item["content"][0]["text"])
        for item in response["output"]
    ]


def test_text_comes_as_a_message_with_its_usage_and_settings(agent_server):
    fields = {"instructions": "Be brief.", "metadata": {'a"': "\n"}, "store": True, "top_p": 0.5, "user": "me"}
    response = respond(agent_server, "Hello", **fields)
    assert outline(response) == [("message", ANSWER)]
    assert response.items() >= (fields | {"store": False, "status": "completed", "model": NAME}).items()
    usage = response["usage"]
    assert usage["output_tokens"] == len(ANSWER.encode()) + 1 == usage["total_tokens"] - usage["input_tokens"]


def test_reasoning_and_calls_are_items_in_the_models_order(agent_server):
    response = respond(agent_server, "Paris", tools=[WEATHER])
    assert outline(response) == [("reasoning", THOUGHT), ("get_weather", {"city": "Lyon"})]
    assert 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] < response["usage"]["output_tokens"]
    assert response["tools"] == [WEATHER | {"strict": False}]
    response = respond(agent_server, "Both", tools=[WEATHER])
    assert outline(response) == [("message", "One moment."), *[("get_weather", {"city": c}) for c in ("Oslo", "Rome")]]
    assert len({item["call_id"] for item in response["output"][1:]}) == 2


def test_a_call_that_does_not_parse_comes_back_as_text(agent_server):
    assert outline(respond(agent_server, "Broken", tools=[WEATHER])) == [("message", SCRIPTS["Broken"])]


@pytest.mark.parametrize(
    ("cue", "limit", "kind"), [("Hello", 5, "message"), ("Ponder", 6, "reasoning"), ("Hello", 0, "message")]
)
def test_the_limit_on_tokens_leaves_a_response_incomplete(agent_server, cue, limit, kind):
    response = respond(agent_server, cue, max_output_tokens=limit)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [(item["type"], item["status"]) for item in response["output"]] == [(kind, "incomplete")]
    assert response["usage"]["output_tokens"] == limit


@pytest.mark.parametrize(
    ("cue", "fields", "names"),
    [
        ("Paris", {"tool_choice": "none"}, []),
        ("Both", {"parallel_tool_calls": False}, ["get_weather"]),
        ("Misfit", {"tool_choice": "required", "tools": [WEATHER]}, ["get_weather"]),
        ("Misfit", {"tools": [WEATHER | {"strict": True}]}, ["get_weather"]),
        ("Paris", {"tool_choice": {"type": "function", "name": "clock"}}, ["clock"]),
        (
            "Paris",
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "required",
                    "tools": [{"type": "function", "name": "clock"}],
                }
            },
            ["clock"],
        ),
    ],
)
def test_the_choice_of_tools_overrules_the_model(agent_server, cue, fields, names):
    response = respond(agent_server, cue, **{"tools": [WEATHER, CLOCK], "max_output_tokens": 300, **fields})
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    assert [call["name"] for call in calls] == names
    assert response["tool_choice"] == fields.get("tool_choice", "auto")
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), CLOCK["parameters"] if names == ["clock"] else CITY)


def test_a_function_in_a_namespace_is_called_and_answered_under_both_names(agent_server, prompts):
    tools = [{"type": "namespace", "name": "mcp__sky__", "description": "Of the sky.", "tools": [WEATHER]}]
    (call,) = respond(agent_server, "Nested", tools=tools)["output"]
    assert (call["namespace"], call["name"]) == ("mcp__sky__", "get_weather")
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "sunny"}
    respond(agent_server, [{"role": "user", "content": "Nested"}, call, result], tools=tools)
    assert prompts[-1].count("mcp__sky__get_weather") == 2
    assert "Of the sky." in prompts[-1]


def test_the_client_parses_text_and_arguments_whole_and_streamed(agent_server):
    responses, tools = agent_server.openai.responses, [openai.pydantic_function_tool(Place)]
    assert responses.parse(model=NAME, input="Plan", text_format=Place).output_parsed == Place(**PLACE)
    with responses.stream(model=NAME, input="Plan", text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(**PLACE)
    with responses.stream(model=NAME, input="Extract", tools=tools) as stream:
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == Place(**PLACE)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    again = [{"role": "user", "content": "Extract"}, call, result]
    assert responses.create(model=NAME, input=again).output_text == ANSWER


def test_a_format_binds_the_text_but_not_the_reasoning(agent_server):
    form = {"type": "json_schema", "name": "city", "schema": CITY}
    response = respond(agent_server, "Ponder", text={"format": form})
    thought, (_, text) = outline(response)
    assert (thought, response["text"]) == (("reasoning", THOUGHT), {"format": form})
    jsonschema.validate(json.loads(text), CITY)
    ((_, text),) = outline(
        respond(agent_server, "Hello", text={"format": {"type": "json_object"}}, max_output_tokens=9)
    )
    assert text.lstrip().startswith("{")


def test_an_effort_of_none_reaches_the_template(agent_server, prompts):
    for effort in ("none", "high"):
        post(agent_server, PATH, {"input": "Hello", "reasoning": {"effort": effort}})
    assert ["</think>" in prompt for prompt in prompts] == [True, False]


@pytest.mark.parametrize("cue", ["Hello", "Ponder"])
def test_logprobs_are_those_of_a_chat_completion(agent_server, cue):
    found = respond(agent_server, cue, top_logprobs=2, **LOGPROBS)["output"][-1]["content"][0]["logprobs"]
    chat = agent_server.chat(messages=[{"role": "user", "content": cue}], temperature=0, logprobs=True, top_logprobs=2)
    assert found == chat.choices[0].logprobs.to_dict()["content"]


def test_a_request_in_the_shape_that_codex_sends_is_answered(agent_server, prompts):
    def said(role, text):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    history = [
        said("developer", "Ask before writing."),
        said("user", "Paris"),
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
            "encrypted_content": None,
        },
        {"type": "function_call", "name": "get_weather", "arguments": '{"city": "Lyon"}', "call_id": "c1"},
        said("assistant", "Asked.") | {"phase": "commentary"},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "sunny"}]},
    ]
    fields = {"instructions": "You write code.", "tools": [WEATHER | {"strict": False}], "tool_choice": "auto"}
    fields |= {"parallel_tool_calls": False, "reasoning": {"effort": "medium", "summary": "auto"}, "store": False}
    fields |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "thread", "client_metadata": {"a": "b"}}
    assert outline(respond(agent_server, history, **fields)) == [("message", ANSWER)]
    assert "<think>\nHm.\n</think>\n\nAsked.\n<tool_call>" in prompts[-1]
    assert respond(agent_server, history, **fields)["usage"]["input_tokens_details"]["cached_tokens"] > 0


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}
CALL = {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": "{}"}
ODD_SCHEMA = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt", "instructions"),
        ({"background": True}, "background", "stream it"),
        ({"truncation": "auto"}, "truncation", '"disabled"'),
        ({"input": None}, "input", "missing"),
        ({"input": 3}, "input", "list of items"),
        ({"input": ["Hello"]}, "input[0]", "give an object"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "input[0].type", "send the item itself"),
        ({"input": [{"id": "rs_1"}]}, "input[0].type", "send the item itself"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", '"message"'),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "runs only the text of"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "missing"),
        ({"input": [CALL | {"arguments": '{"city'}]}, "input[0].arguments", "JSON object"),
        ({"input": [{"role": "user", "content": ""}] * 8193}, "input", "8192"),
        ({"input": "a" * 17000}, "input", "maximum context length"),
        ({"max_output_tokens": 17000}, "input", "set max_output_tokens to"),
        ({"max_tokens": 1}, "max_tokens", "not a field"),
        ({"temperature": 3}, "temperature", "2"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].function", "not a field"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "get_weather"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "other"),
        ({"tool_choice": "any"}, "tool_choice", '"required"'),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "missing"),
        ({"text": {"format": {"type": "json_schema", "schema": ODD_SCHEMA}}}, "text.format.schema", "uniqueItems"),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort", "great"),
        ({"stream": True, "max_output_tokens": 9000, "top_logprobs": 20, **LOGPROBS}, None, "lower top_logprobs"),
        ({"top_logprobs": 1}, "top_logprobs", "include"),
        ({"tools": [WEATHER], **LOGPROBS}, "include", "/v1/chat/completions"),
    ],
)
def test_a_refusal_names_the_field_and_the_fix(agent_server, fields, param, words):
    response, content = agent_server.ask("POST", PATH, {"input": "Hello", **fields})
    error = json.loads(content)["error"]
    assert (response.status, error["param"]) == (400, param), error
    assert words in error["message"]


def test_a_body_for_the_parsers_process_is_read_like_any_other(agent_server):
    given = [CALL | {"id": "x" * 2**16}, {"type": "function_call_output", "call_id": "c", "output": "sunny"}]
    assert outline(respond(agent_server, given, tools=[WEATHER])) == [("message", ANSWER)]
