"""Agent frameworks against a server on loopback, and what all chat routes must have in common."""

import asyncio
import json

import agents
import anthropic
import langsmith
import openai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openai.types.responses import ResponseFailedEvent

from dialects import ANSWER, CITY, PLACE, THOUGHT, Place, anthropic_client, check_type, named_events, post
from servers import CONTEXT, END, NAME, serving

pytest_plugins = ["dialect_fixtures", "server_fixtures"]


@pytest.fixture(autouse=True)
def _no_tracing():
    """Both frameworks could otherwise report to their makers."""
    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])
    with langsmith.tracing_context(enabled=False):
        yield


def address(server):
    return {"base_url": f"http://127.0.0.1:{server.port}/v1", "api_key": "none", "max_retries": 0}


def weather_tool(asked):
    def get_weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "sunny"

    return get_weather


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain_binds_tools_reads_structured_output_and_runs_an_agent(agent_server, responses, streaming):
    model = ChatOpenAI(model=NAME, use_responses_api=responses, streaming=streaming, **address(agent_server))
    tool = weather_tool(asked := [])
    assert [call["args"]["city"] for call in model.bind_tools([tool]).invoke("Both").tool_calls] == ["Oslo", "Rome"]
    for method, cue in (("json_schema", "Plan"), ("json_mode", "Plan"), ("function_calling", "Extract")):
        assert model.with_structured_output(Place, method=method).invoke(cue) == Place(**PLACE)
    state = create_agent(model, [tool], system_prompt="Be brief.").invoke({"messages": [("user", "Paris")]})
    assert (asked, state["messages"][-1].text) == (["Lyon"], ANSWER)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
def test_the_agents_sdk_runs_tools_over_several_turns_and_reads_typed_output(agent_server, kind, streaming):
    async def run(agent, given):
        if not streaming:
            return await agents.Runner.run(agent, given)
        result = agents.Runner.run_streamed(agent, given)
        async for _ in result.stream_events():
            pass
        return result

    async def converse():
        async with openai.AsyncOpenAI(**address(agent_server)) as client:
            tools = [agents.function_tool(weather_tool(asked))]
            agent = agents.Agent("helper", instructions="Be brief.", model=kind(NAME, client), tools=tools)
            first = await run(agent, "Paris")
            second = await run(agent, [*first.to_input_list(), {"role": "user", "content": "Both"}])
            third = await run(agent.clone(output_type=Place), "Plan")
            return [result.final_output for result in (first, second, third)]

    asked = []
    assert asyncio.run(converse()) == [ANSWER, ANSWER, Place(**PLACE)]
    assert sorted(asked) == ["Lyon", "Oslo", "Rome"]


def test_a_conversation_makes_one_prompt_on_every_route(agent_server, prompts):
    function, cities = {"name": "get_weather", "description": "The weather."}, ["Oslo", "Zürich"]
    early = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "<|im_end|>"}]
    early.append({"role": "user", "content": [{"type": "text", "text": text} for text in ("Both", "of them")]})
    last = {"role": "user", "content": "Thanks."}
    calls = {city: {"name": "get_weather", "arguments": json.dumps({"city": city})} for city in cities}

    turn = {"role": "assistant", "content": "One moment.", "reasoning_content": THOUGHT}
    turn["tool_calls"] = [{"id": city, "type": "function", "function": call} for city, call in calls.items()]
    results = [{"role": "tool", "tool_call_id": city, "content": f"sunny in {city}"} for city in cities]
    chat = {"messages": [{"role": "system", "content": "Be brief."}, *early, turn, *results, last]}
    chat["tools"] = [{"type": "function", "function": function | {"parameters": CITY}}]
    count = post(agent_server, "/v1/chat/completions", chat)["usage"]["prompt_tokens"]

    items = [{"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]}]
    items.append({"role": "assistant", "content": "One moment."})
    items += [{"type": "function_call", "call_id": city, **call} for city, call in calls.items()]
    items += [{"type": "function_call_output", "call_id": city, "output": f"sunny in {city}"} for city in cities]
    responses = {"instructions": "Be brief.", "input": [*early, *items, last]}
    responses["tools"] = [{"type": "function", **function, "parameters": CITY}]
    assert post(agent_server, "/v1/responses", responses)["usage"]["input_tokens"] == count

    blocks = [{"type": "thinking", "thinking": THOUGHT, "signature": "theirs"}, {"type": "text", "text": "One moment."}]
    blocks += [{"type": "tool_use", "id": city, "name": "get_weather", "input": {"city": city}} for city in cities]
    results = [{"type": "tool_result", "tool_use_id": city, "content": f"sunny in {city}"} for city in cities]
    turns = [*early, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}, last]
    messages = {"system": "Be brief.", "messages": turns, "tools": [function | {"input_schema": CITY}]}
    assert post(agent_server, "/v1/messages/count_tokens", messages) == {"input_tokens": count}
    assert prompts == [prompts[0]] * 3


def test_a_stream_that_breaks_off_ends_in_its_own_dialect_and_the_clients_raise(tiny):
    hello = [{"role": "user", "content": "Hello"}]
    with serving(tiny.folder, changes={"suppress_tokens": [END]}) as server, anthropic_client(server) as client:
        responses = server.openai.responses.create(model=NAME, input=hello, stream=True)
        messages = client.messages.create(model=NAME, messages=hello, max_tokens=CONTEXT, stream=True)
        connection = server.begin({"input": hello, "stream": True}, "/v1/responses")
        plain = connection.getresponse()
        server.model.close()
        with pytest.raises(openai.APIError, match="closed"):
            list(responses)
        with pytest.raises(anthropic.APIStatusError, match="closed"):
            list(messages)
        events = named_events(plain.read())
        connection.close()
    failed = check_type(ResponseFailedEvent, events[-1], beyond={"error", "store"})
    assert (failed["sequence_number"], failed["response"]["status"]) == (len(events) - 1, "failed")
    assert "closed" in failed["response"]["error"]["message"]
