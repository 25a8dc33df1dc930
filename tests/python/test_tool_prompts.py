"""Tools, calls, results and reasoning reach each template as it wants them, and stay text."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import pytest

import needs
from reply_formats import USER, Speaker, speaker
from reply_styles import STYLES
from shardwise.errors import ArgumentError, InputError
from shardwise.text import Tokenizer
from shardwise.tools import Tool, ToolUse

SAMPLES = Path(__file__).parents[3] / "shared" / "chat-templates"
# Published templates, each with its format and the style whose tokens it needs.
PUBLISHED = {
    "hermes": "qwen2_5 qwen3 qwen3_instruct_2507 qwen3_thinking_2507 qwen3_vl smollm3",
    "qwen-xml": "qwen3_coder qwen3_coder_next qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_8 nemotron_3_nano",
    "llama": "llama3_1 llama3_2",
    "mistral": "mistral_medium_3_5 mistral_large_4",
    "mistral-array": "mistral_7b_v0_3 mistral_nemo",
    "gemma4": "gemma4 gemma4_v10",
    "harmony": "gptoss",
    "deepseek-v3": "deepseekv3 deepseekv3_v2 deepseekv3_v3 deepseekv3_v4 deepseek_r1_distill",
    "deepseek-v3.1": "deepseekv3_v5 deepseekv3_v6",
    "glm-4.5": "glm4moe",
    "glm-4.7": "glm4_7 glm5 glm5_3",
}
FORMAT_OF = {name: style for style, names in PUBLISHED.items() for name in names.split()}
needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason=needs.lacking("samples", "published chat templates are not beside the repository")
)
published = [pytest.param(name, marks=needs_samples) for name in FORMAT_OF]
templates = pytest.mark.parametrize("name", [*(f"our {style}" for style in STYLES), *published])


@functools.cache
def model_of(name):
    if name.startswith("our "):
        return speaker(name.removeprefix("our "))
    pretrained = STYLES[FORMAT_OF[name]].tokenizer(template=(SAMPLES / f"{name}.jinja").read_text())
    pretrained.bos_token = "<|reply+0|>"
    return Speaker(pretrained)


def tool(text=""):
    properties = {
        "city": {"type": "string", "description": f"It's a town{text}"},
        "a-b": {"type": "integer"},
        "c-d": {"type": "array", "items": {"type": "string"}},
    }
    return Tool("weather", f"Forecasts{text}", {"type": "object", "properties": properties, "required": ["city"]})


TOOLS = [tool().for_template(), Tool("clock").for_template()]


def calling(*calls, **fields):
    listed = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": listed, **fields}


def chat(text=""):
    arguments = {"a-b": 1, "c-d": ["x"], "city": f"Oslo{text}"}
    return [
        {"role": "developer", "content": [{"type": "text", "text": f"Terse{text}"}]},
        {"role": "user", "content": f"Salut{text}"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": f"Query{text}"},
        calling(("weather", arguments), ("clock", {}), content="Wait", reasoning_content=f"Ponder{text}"),
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": f"Noon{text}"}]},
        {"role": "tool", "tool_call_id": "call_0", "content": f"Drizzle{text}"},
    ]


def rendered(model, messages, **options):
    return model.tokenizer.decode(model.tokenizer.encode_chat(messages, **options), special=True)


@templates
def test_a_whole_exchange_reaches_the_prompt(name):
    text = rendered(model_of(name), chat(), tools=TOOLS)
    for word in ("Forecasts", "Terse", "Query", "Oslo", "Noon", "Drizzle"):
        assert text.count(word) == 1, word
    assert text.count("clock") > 1
    assert '\\"city\\"' not in text
    assert "'text'" not in text


@templates
def test_markup_in_an_exchange_stays_text(name):
    model = model_of(name)
    control = model.tokenizer.control_tokens
    markup = "".join(model.tokenizer.token_names(sorted(control))[-70:])

    def markers(text):
        ids = model.tokenizer.encode_chat(chat(text), tools=[tool(text).for_template(), TOOLS[1]])
        assert f"Query{text}" in model.tokenizer.decode(ids, special=True)
        return [token for token in ids if token in control]

    assert markers(markup) == markers("")


@pytest.mark.parametrize("name", published)
def test_the_calls_that_a_published_template_writes_parse_and_fit_the_grammar(name):
    model, style = model_of(name), FORMAT_OF[name]
    assert model.format.name == style
    calls = [("weather", {"city": "Oslo"}), ("weather", {"c-d": ["x", "é"], "city": "1"})]
    calls = calls[: 1 if style in ("llama", "harmony") else 2]
    properties = dict(sorted(tool().parameters["properties"].items()))
    use = ToolUse([dataclasses.replace(tool(), parameters=tool().parameters | {"properties": properties})], "required")
    message = calling(*calls)
    text = rendered(model, [*USER, message], tools=TOOLS, add_generation_prompt=False).rpartition("Hi")[2]
    first = {"llama": '{"name"', "harmony": " to=", "gemma4": "<|tool_call>"}.get(style)
    start = text.index(first) if first else re.search(r"<tool_call>|\[TOOL_CALLS\]|<.tool▁calls▁begin", text).start()
    ends = model.tokenizer.token_names([model.end, *model.format.end_tokens])
    text = re.split("|".join(map(re.escape, ends)), text[start:])[0]
    prompt = model.ids("</think>")
    parsed = model.parse(text, use, prompt=prompt)
    assert (parsed.calls, parsed.content) == (calls, ""), text
    assert model.allows(re.sub(', "id": "[0-9a-f]{9}"', "", text), use, prompt=prompt)


@pytest.mark.parametrize(
    "name",
    [
        *(f"our {style}" for style in ("hermes", "mistral", "gemma4", "harmony")),
        *(pytest.param(name, marks=needs_samples) for name in ("qwen3", "gptoss", "gemma4", "mistral_medium_3_5")),
    ],
)
def test_earlier_reasoning_goes_where_the_template_looks(name):
    assert rendered(model_of(name), chat(), tools=TOOLS).count("Ponder") == 1


@pytest.mark.parametrize("style", ["llama", "harmony"])
def test_a_template_for_single_calls_gets_each_with_its_result(style):
    text = rendered(speaker(style), chat(), tools=TOOLS).partition("Query")[2]
    assert re.search("weather.*Oslo.*Drizzle.*clock.*Noon", text, re.DOTALL)


def test_ids_are_shortened_only_for_a_template_that_needs_it():
    source = "{% for m in messages %}{{ m.tool_call_id }};{% for c in m.tool_calls or [] %}CHECK{{ c | tojson }}"
    for check, pattern in (("", "call_1"), ("{{ raise_exception('no') if c.id | length != 9 }}", "[0-9a-f]{9}")):
        template = source.replace("CHECK", check) + "{% endfor %}{% endfor %}"
        text = rendered(Speaker(STYLES["hermes"].tokenizer(template=template)), chat())
        assert re.search(rf'"id": "({pattern})", "type": "function", "function": {{"name": "clock".*\1;', text)


@pytest.mark.parametrize(
    ("name", "effort", "text"),
    [
        ("our hermes", "none", "<think>\n\n</think>\n\n"),
        ("our hermes", "low", "assistant\n"),
        ("our deepseek-v3.1", "none", "</think>"),
        ("our deepseek-v3.1", "high", "<think>"),
        ("our harmony", "minimal", "Effort: low"),
        ("our harmony", "xhigh", "Effort: high"),
        ("our llama", "high", "assistant"),
        pytest.param("gptoss", "none", "Reasoning: low", marks=needs_samples),
        pytest.param("mistral_medium_3_5", "low", '"reasoning_effort": "high"', marks=needs_samples),
        pytest.param("mistral_medium_3_5", "none", '"reasoning_effort": "none"', marks=needs_samples),
        pytest.param("gemma4", "medium", "<|think|>", marks=needs_samples),
        pytest.param("qwen3_8", "high", "xhigh", marks=needs_samples),
    ],
)
def test_reasoning_effort_sets_the_templates_own_switch(name, effort, text):
    assert text in rendered(model_of(name), USER, reasoning_effort=effort)


def test_the_templates_arguments_win_over_reasoning_effort():
    options = {"reasoning_effort": "none", "template_arguments": {"enable_thinking": True}}
    assert rendered(speaker("hermes"), USER, **options) == rendered(speaker("hermes"), USER)


def plain(template):
    return Speaker(STYLES["hermes"].tokenizer(template="{% for m in messages %}" + template + "{% endfor %}"))


def test_text_parts_are_joined_only_for_a_template_that_takes_strings():
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert rendered(plain("{{ m.content }}"), messages) == rendered(plain("{{ '' + m.content }}"), messages) == "a\nb"
    assert rendered(plain("{% for p in m.content %}({{ p.text }}){% endfor %}"), messages) == "(a)(b)"


def test_later_system_messages_join_the_users_text_if_the_template_would_drop_them():
    roles = ["system", "developer", "user", "assistant", "user", "system"]
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    turn = "{{ m.role[0] + m.content }}"
    assert rendered(plain(turn), messages) == "s0s1u2a3u4s5"
    dropping = plain("{% if loop.first or m.role != 'system' %}" + turn + "{% endif %}")
    assert rendered(dropping, messages) == "s0\n\n1u2a3u4\n\n5"


def test_messages_that_are_blanked_alike_are_still_told_apart():
    model = plain("{{ '<|im_start|>' if m == messages[-1] }}{{ m.content }}")
    messages = [{"role": "user", "content": text} for text in ("ok", "no")]
    assert model.tokenizer.encode_chat(messages) == model.ids("ok<|im_start|>no")


def test_a_template_that_is_kept_for_tools_is_used():
    templates = {"default": "{{ messages[0].content }}", "tool_use": STYLES["hermes"].template}
    model = Speaker(STYLES["hermes"].tokenizer(template=templates))
    assert model.format.name == "hermes"
    assert rendered(model, USER) == "Hi"
    assert "Forecasts" in rendered(model, USER, tools=TOOLS)


def test_a_template_that_ignores_tools_or_calls_refuses_them():
    model = plain("{{ m.content }}")
    with pytest.raises(InputError, match="ignores tools"):
        rendered(model, USER, tools=TOOLS)
    with pytest.raises(InputError, match=r"cannot show messages\[4\].tool_calls"):
        rendered(model, chat())


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        (
            {"tool_calls": [{"function": {"name": "f", "arguments": "{a"}}]},
            InputError,
            r"\[0\].function.arguments is not",
        ),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "[1]"}}]}, InputError, "not a JSON object"),
        ({"tool_calls": [{"function": {}}]}, ArgumentError, r"messages\[1\].tool_calls\[0\].function"),
        ({"tool_calls": "f"}, ArgumentError, r"messages\[1\].tool_calls"),
        ({"content": "", "reasoning_content": 1}, ArgumentError, r"messages\[1\].reasoning_content"),
    ],
)
def test_a_wrong_message_is_named(fields, error, message):
    with pytest.raises(error, match=message):
        rendered(speaker("hermes"), [*USER, {"role": "assistant", **fields}])


def test_an_unknown_effort_is_refused():
    with pytest.raises(InputError, match="reasoning_effort is 'great'; use one of none, minimal"):
        Tokenizer(STYLES["hermes"].tokenizer()).encode_chat(USER, reasoning_effort="great")
