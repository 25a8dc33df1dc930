"""An agent's loop in every format, through the engine, the server and OpenAI's client."""

import json

import pytest

import scripted
from servers import serving

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALLS = [("weather", {"city": "Tromsø", "days": 2}), ("weather", {"city": "12"})]
ANSWER = "Take a coat."


def calls_of(calls):
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.parametrize("style", scripted.STYLES)
def test_an_agent_calls_tools_and_answers(tmp_path, style):
    thought = "I should look." if scripted.STYLES[style].thought else None
    calls = CALLS[: 1 if style == "harmony" else 2]
    script = {
        "FORECAST": scripted.reply(style, calls=calls, reasoning=thought),
        "SLEET": scripted.reply(style, ANSWER, reasoning=thought),
    }
    messages = [{"role": "user", "content": "FORECAST?"}]
    with serving(scripted.save(tmp_path, style, script)) as server:

        def ask(**fields):
            return server.chat(messages=messages, tools=TOOLS, max_tokens=400, temperature=0, **fields)

        for tool_choice in ("required", "auto"):
            (choice,) = ask(tool_choice=tool_choice).choices
            message = choice.message
            assert (choice.finish_reason, message.content, calls_of(message.tool_calls)) == ("tool_calls", None, calls)
            assert getattr(message, "reasoning", None) == thought

        deltas = [chunk.choices[0].delta for chunk in ask(stream=True)]
        assert calls_of(call for delta in deltas for call in delta.tool_calls or ()) == calls
        assert "".join(getattr(delta, "reasoning", None) or "" for delta in deltas) == (thought or "")
        assert not any(delta.content for delta in deltas)

        results = [{"role": "tool", "tool_call_id": call.id, "content": "SLEET"} for call in message.tool_calls]
        messages += [message, *results]
        (choice,) = ask().choices
        assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", ANSWER, None)
