"""Tool calls and reasoning in chat completions, from a model that is scripted to write them."""

import json

import openai
import pydantic
import pytest
from openai.types import chat

import scripted
from servers import NAME, events, serving
from shardwise.server import replies
from test_server_interface import assert_conforms

CHAT = "/v1/chat/completions"
THOUGHT, ANSWER = 'Look "it" up, é.', "It is fine; enjoy it."
PARIS, ROME = ("weather", {"city": "Paris"}), ("weather", {"city": "Rôme"})
BROKEN = '<tool_call>\n{"name": "weather", "arguments": {"city": }\n</tool_call>'


class City(pydantic.BaseModel):
    city: str


class Zone(pydantic.BaseModel):
    zone: bool


def tool(name, kind, **more):
    parameters = kind.model_json_schema() | {"additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", City), tool("zonetime", Zone)]


def asking(cue):
    return [{"role": "user", "content": f"Tell me: {cue}"}]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    script = {
        "ONE": scripted.reply("hermes", reasoning=THOUGHT, calls=[PARIS]),
        "BOTH": scripted.reply("hermes", calls=[PARIS, ROME]),
        "SAYING": scripted.reply("hermes", "Wait.", calls=[PARIS]),
        "SUNNY": scripted.reply("hermes", ANSWER, reasoning=THOUGHT),
        "FILLED": scripted.reply("hermes", '{"city": "Paris"}', reasoning=THOUGHT),
        "BROKEN": BROKEN,
    }
    with serving(scripted.save(tmp_path_factory.mktemp("agent"), "hermes", script)) as server:
        yield server


def summary(choice):
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    return getattr(choice.message, "reasoning", None), choice.message.content or "", calls, choice.finish_reason


def both_ways(server, cue, **fields):
    """What a reply holds, which must be the same whole and as OpenAI's client assembles its stream."""
    fields = {"model": NAME, "messages": asking(cue), "tools": TOOLS, "temperature": 0, "max_tokens": 300} | fields
    whole = server.openai.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    return summary(whole.choices[0])


@pytest.mark.parametrize(
    ("cue", "wanted"),
    [
        ("ONE", (THOUGHT, "", [PARIS], "tool_calls")),
        ("BOTH", (None, "", [PARIS, ROME], "tool_calls")),
        ("SAYING", (None, "Wait.", [PARIS], "tool_calls")),
        ("SUNNY", (THOUGHT, ANSWER, [], "stop")),
        ("BROKEN", (None, BROKEN, [], "stop")),
    ],
)
def test_reasoning_text_and_calls_have_their_own_fields(agent, cue, wanted):
    assert both_ways(agent, cue, n=2) == wanted


def test_a_client_that_reads_only_content_gets_text_in_every_chunk(agent):
    chunks = agent.chat(messages=asking("SUNNY"), stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == ANSWER


def test_replies_with_calls_have_the_described_shape_and_a_logprob_for_every_token(agent):
    fields = {"messages": asking("BOTH"), "tools": TOOLS, "logprobs": True}
    whole = json.loads(agent.ask("POST", CHAT, fields)[1])
    assert_conforms(chat.ChatCompletion, whole)
    (choice,) = whole["choices"]
    assert choice["message"]["content"] is None
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2
    assert len(choice["logprobs"]["content"]) == whole["usage"]["completion_tokens"]
    entries = []
    for chunk in events(agent.ask("POST", CHAT, fields | {"stream": True})[1]):
        assert_conforms(chat.ChatCompletionChunk, chunk)
        entries += (chunk["choices"][0]["logprobs"] or {"content": []})["content"]
    assert entries == choice["logprobs"]["content"]


def test_reasoning_tokens_are_counted_for_all_choices(agent):
    usage = agent.chat(messages=asking("SUNNY"), n=2).usage
    thought, others = usage.completion_tokens_details.reasoning_tokens, 2 * len(ANSWER)
    assert 2 * len(THOUGHT.encode()) <= thought < usage.completion_tokens - others


def test_a_reply_that_is_cut_short_loses_nothing(agent):
    _, text, calls, reason = both_ways(agent, "BOTH", max_tokens=75)
    assert (calls, reason) == ([PARIS], "length")
    assert text.lstrip().startswith('<tool_call>\n{"name"')
    assert both_ways(agent, "SUNNY", max_tokens=6) == ("Look", "", [], "length")
    assert both_ways(agent, "SUNNY", stop=["; enj"]) == (THOUGHT, "It is fine", [], "stop")


def test_the_choice_of_tools_overrules_the_model(agent):
    def names(cue, **fields):
        return [name for name, _ in both_ways(agent, cue, **fields)[2]]

    def only(name, mode):
        subset = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        return {"type": "allowed_tools", "allowed_tools": subset}

    assert names("BOTH", tool_choice="none") == []
    assert names("BOTH", parallel_tool_calls=False) == ["weather"]
    assert (
        names("BOTH", tool_choice="required") == names("BOTH", tool_choice=only("weather", "auto")) == ["weather"] * 2
    )
    assert names("BOTH", tool_choice={"type": "function", "function": {"name": "weather"}}) == ["weather"]
    assert names("SUNNY", tool_choice=only("weather", "auto")) == []
    for choice in ({"type": "function", "function": {"name": "zonetime"}}, only("zonetime", "required")):
        name, arguments = both_ways(agent, "SUNNY", tool_choice=choice)[2][0]
        assert (name, type(arguments["zone"])) == ("zonetime", bool)
    assert names("SUNNY", tool_choice="required", tools=TOOLS[1:])[0] == "zonetime"


def prompt_of(server, messages, **fields):
    ids = json.loads(server.ask("POST", "/tokenize", {"messages": messages, **fields})[1])["tokens"]
    assert server.chat(messages=messages, max_tokens=0, extra_body=fields).usage.prompt_tokens == len(ids)
    return server.served.tokenizer.decode(ids, special=True)


def test_the_clients_own_messages_can_be_sent_back_in_every_form(agent):
    completions, question = agent.openai.chat.completions, asking("ONE")
    fields = {"model": NAME, "tools": [openai.pydantic_function_tool(City, name="weather")]}
    with completions.stream(messages=question, **fields) as stream:
        assembled = stream.get_final_completion()
    parsed = completions.parse(messages=question, **fields)
    assert parsed.choices[0].message.tool_calls[0].function.parsed_arguments == City(city="Paris")
    for reply in (completions.create(messages=question, **fields), parsed, assembled):
        message = reply.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "SUNNY"}
        for form in (message, message.model_dump(), message.to_dict()):
            assert completions.create(messages=[*question, form, result], **fields).choices[0].message.content == ANSWER


def test_the_template_sees_tools_calls_results_reasoning_and_effort(agent):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    cached = {"cache_control": {"type": "ephemeral"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "rain", **cached}], **cached}
    for name in ("reasoning", "reasoning_content"):
        turn = {"role": "assistant", "content": None, "tool_calls": [call], name: "hmm"}
        text = prompt_of(agent, [*asking("ONE"), turn, result], tools=TOOLS)
        places = [text.index(words) for words in ("zonetime", "hmm", '{"city": "Oslo"}', "rain")]
        assert places == sorted(places)
    assert prompt_of(agent, asking("ONE"), reasoning_effort="none").rstrip().endswith("</think>")
    assert "</think>" not in prompt_of(agent, asking("ONE"), reasoning_effort="high")


def test_a_schema_holds_after_the_reasoning_and_beside_tools(agent):
    parse = agent.openai.chat.completions.parse
    message = parse(model=NAME, messages=asking("FILLED"), response_format=City).choices[0].message
    assert (message.reasoning, message.parsed) == (THOUGHT, City(city="Paris"))
    fields = {"model": NAME, "response_format": Zone, "tools": [openai.pydantic_function_tool(City, name="weather")]}
    assert summary(parse(messages=asking("ONE"), **fields).choices[0]) == (THOUGHT, "", [PARIS], "tool_calls")
    assert isinstance(parse(messages=asking("SUNNY"), **fields).choices[0].message.parsed, Zone)


def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_its_keyword(agent):
    parameters = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    function = {"name": "weather", "parameters": parameters}
    assert agent.chat(messages=asking("SUNNY"), tools=[{"type": "function", "function": function}]).choices
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        agent.chat(messages=asking("SUNNY"), tools=[{"type": "function", "function": function | {"strict": True}}])
    assert caught.value.param == "tools"


def test_a_stream_stays_alive_while_a_call_is_held_back(agent, monkeypatch):
    monkeypatch.setattr(replies, "_LONGEST_SILENCE", 0)
    fields = {"messages": asking("BOTH"), "tools": TOOLS, "stream": True}
    assert any(b"\n\n: keep-alive\n\n" in agent.ask("POST", CHAT, fields)[1] for _ in range(20))
    assert both_ways(agent, "BOTH")[2] == [PARIS, ROME]


@pytest.mark.parametrize("style", ["llama", "harmony"])
def test_a_formats_own_end_token_ends_the_call(tmp_path, style):
    script = {"ONE": scripted.reply(style, calls=[PARIS]) + "more"}
    with serving(scripted.save(tmp_path, style, script)) as server:
        assert both_ways(server, "ONE") == (None, "", [PARIS], "tool_calls")
