"""A reply's tokens as reasoning, content and calls, in every format."""

import dataclasses
import random
import re

import pytest

from reply_formats import USER, VARIANTS, Parsed, Speaker, speaker
from reply_styles import STYLES, reply
from shardwise.errors import InputError
from shardwise.tools import Content, Reasoning, Tool, ToolUse
from shardwise.tools.reader import Reader

PROPERTIES = {"city": {"type": "string"}, "code": {"type": "string"}, "days": {"type": "integer"}}
USE = ToolUse([Tool("get", parameters={"type": "object", "properties": PROPERTIES}), Tool("get.time-2")])
CALLS = [
    ("get", {"city": ' Tromsø 🌧\n"a" \\ {[<', "code": "007", "days": 3, "more": [None, {"k": 1.5, "s": "}"}]}),
    ("get.time-2", {}),
]
CALL = ("get", {"city": "Oslo"})

variants = pytest.mark.parametrize("variant", VARIANTS)


def example(variant):
    style = variant.removesuffix("/text")
    calls = CALLS[: 1 if style == "harmony" else 2]
    reasoning = "Is 1 < 2?\n\nOui, é." if STYLES[style].thought else ""
    return reply(style, "Let me  look. <", calls=calls, reasoning=reasoning), Parsed(
        "Let me  look. <", calls, reasoning
    )


@variants
def test_the_format_is_found_from_the_template(variant):
    model, style = speaker(variant), variant.removesuffix("/text")
    assert model.format.name == style
    if last := STYLES[style].last:
        assert model.ids(last)[0] in model.format.end_tokens


@variants
def test_a_reply_parses_alike_wherever_it_is_cut(variant):
    model, (text, expected) = speaker(variant), example(variant)
    ids = [*model.ids(text), model.end]
    for cuts in ([], range(len(ids) + 1), *([cut] for cut in range(len(ids) + 1))):
        assert model.parse(ids, USE, cuts) == expected, cuts


@variants
def test_a_reply_parses_alike_in_tokens_of_any_length(variant):
    """Runs of bytes become tokens past the vocabulary, whose bytes the parser is given."""
    model, (text, expected), chance = speaker(variant), example(variant), random.Random(0)
    control = model.tokenizer.control_tokens
    for _ in range(20):
        texts = [model.tokenizer.text_bytes(token) or b"" for token in range(len(model.pretrained))]
        ids = []
        for token in model.ids(text):
            has_text = any(texts[earlier] for earlier in ids[:-1])
            if has_text and not {token, ids[-1]} & control and chance.random() < 0.8:
                texts.append(texts[ids.pop()] + texts[token])
                ids.append(len(texts) - 1)
            else:
                ids.append(token)
        assert model.parse(ids, USE, texts=texts) == expected


@variants
def test_a_call_that_is_cut_short_comes_back_as_text(variant):
    model, style = speaker(variant), variant.removesuffix("/text")
    before, ids = model.ids(reply(style).removesuffix(STYLES[style].answer[:-2])), model.ids(reply(style, calls=[CALL]))
    whole = next(end for end in range(len(ids) + 1) if model.parse(ids[:end], USE).calls)
    assert "Oslo" in model.tokenizer.decode(ids[:whole])
    for end in range(len(before) + 1, whole):
        written = model.tokenizer.decode(ids[len(before) : end], special=True)
        if style != "harmony" or "to" in written:
            assert model.parse(ids[:end], USE) == Parsed(written)


@variants
def test_a_damaged_reply_loses_no_word(variant):
    model, chance = speaker(variant), random.Random(0)
    style = variant.removesuffix("/text")
    words = ["QQ", "WW", "XX", "YY", "ZZ"]
    calls = [("get", {"city": "XX", "more": ["YY"]}), ("get", {"code": "ZZ"})]
    whole = model.ids(reply(style, "WW", calls=calls, reasoning="QQ"))
    letters = set(model.ids("".join(words)))
    places = [place for place, token in enumerate(whole) if token not in letters]
    written = [word for word in words if word in model.tokenizer.decode(whole)]
    for _ in range(150):
        ids = list(whole)
        for place in sorted(chance.sample(places, chance.randint(1, 3)), reverse=True):
            ids[place : place + 1] = [whole[other] for other in chance.sample(places, chance.randint(0, 2))]
        found = repr(model.parse(ids, USE))
        assert all(word in found for word in written), model.tokenizer.decode(ids, special=True)


@variants
def test_a_call_of_an_unknown_tool_is_text(variant):
    parsed = speaker(variant).parse(reply(variant.removesuffix("/text"), calls=[("put", {"city": "Oslo"})]), USE)
    assert not parsed.calls
    assert re.search("put.*city.*Oslo", parsed.content, re.DOTALL)


def test_a_broken_call_leaves_its_neighbours_whole():
    good, bad = reply("hermes", calls=[CALL]), '<tool_call>\n{"name": "get", "arguments": {"a": 1\n</tool_call>'
    assert speaker("hermes").parse(f"{good}\n{bad}\n{good}", USE) == Parsed(bad, [CALL, CALL])


def test_a_marker_that_has_a_token_is_text_when_it_is_spelled_out():
    model, text = speaker("hermes"), reply("hermes", calls=[CALL], reasoning="Hm.")
    assert model.parse([token for letter in text for token in model.ids(letter)], USE) == Parsed(text)


@pytest.mark.parametrize("variant", ["hermes", "hermes/text", "qwen-xml", "mistral", "gemma4"])
def test_an_argument_may_hold_markers(variant):
    call = ("get", {"city": "<think></tool_call>[ARGS]<|tool_call>"})
    assert speaker(variant).parse(reply(variant.removesuffix("/text"), calls=[call]), USE).calls == [call]


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("hermes", '<tool_call>{"arguments":{"city":"Oslo"},"name":"get"}'),
        ("hermes", '<tool_call> {"name": "get", "arguments": "{\\"city\\": \\"Oslo\\"}"} </tool_call>\n'),
        ("llama", '\n{\n  "type": "function",\n  "name": "get",\n  "parameters": {"city": "Oslo"}\n}'),
        ("llama4", '<|python_start|>{"name": "get", "parameters": {"city": "Oslo"}}<|python_end|>'),
        ("mistral", '[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}'),
        ("mistral-array", '[TOOL_CALLS] [{"name": "get", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]'),
        ("qwen-xml", "</think><tool_call><function=get><parameter=city>Oslo</parameter></function></tool_call>"),
        ("gemma4", '<|tool_call>call:get{ <|"|>city<|"|> : "Oslo" }<tool_call|>'),
        ("harmony", ' to=functions.get<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'),
    ],
)
def test_other_ways_in_which_models_write_a_call(style, text):
    assert speaker(style).parse(text, USE) == Parsed(calls=[CALL])


@pytest.mark.parametrize("text", ['{"city": "Oslo"}', '{"name": "get"}', '{"name": "Ada", "age": 3} ', " {a}", "{"])
def test_llamas_json_answer_is_no_call(text):
    assert speaker("llama").parse(text, USE) == Parsed(text)


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, '"1"', '"1"'),
        ({"type": "string"}, "\n  null\n", "\n  null\n"),
        ({"type": "string", "format": "date"}, "2031", "2031"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, '{ "unfinished', '{ "unfinished'),
        ({"type": [{}], "anyOf": 3}, "[1]", [1]),
    ],
)
def test_the_schema_gives_a_tagged_value_its_type(schema, raw, value):
    definitions = {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    use = ToolUse([Tool("f", parameters={"properties": {"a": schema}, "$defs": definitions})])
    assert speaker("qwen-xml").parse(reply("qwen-xml", calls=[("f", {"a": raw})]), use).calls == [("f", {"a": value})]


def test_arguments_keep_their_digits_and_are_json():
    model, digits = speaker("hermes"), "9" * 5000
    text = f'<tool_call>{{"name": "get", "arguments": {{"a": {digits}, "b": 1e999, "c": "x\ny", "d": None}}}}'
    (call,) = model.format.parser(model.prompt, USE).push(model.ids(text), last=True)
    assert call.arguments == f'{{"a": {digits}, "b": 1e999, "c": "x\\ny", "d": null}}'
    assert re.fullmatch("call_[0-9a-f]{24}", call.id)


def test_arguments_that_are_nested_too_deeply_are_text():
    text = '<tool_call>{"name": "get", "arguments": {"a": ' + "[" * 20_000 + "]" * 20_000 + "}}"
    assert speaker("hermes").parse(text, USE) == Parsed(text)


def test_text_is_given_as_soon_as_it_can_be_no_markup():
    model = speaker("hermes/text")
    parser = model.format.parser(model.prompt, USE)
    pushes = ["<thi", "nk>\nA ", "b</", "think>\n\nC <tool", "s"]
    deltas = [[], [Reasoning("A")], [Reasoning(" b")], [Content("C")], [Content(" <tools")]]
    assert [parser.push(model.ids(text), last=False) for text in pushes] == deltas


def test_a_reply_without_markup_is_unchanged():
    assert speaker("hermes").parse("\n a </think> b \n", USE) == Parsed("\n a </think> b \n")
    assert speaker("harmony").parse("No header here.", USE) == Parsed("No header here.")


def test_the_prompt_says_whether_reasoning_is_open():
    model = speaker("qwen-xml")
    assert model.parse("Cut sho", USE) == Parsed(reasoning="Cut sho")
    assert model.parse("A", USE, prompt=model.tokenizer.encode_chat(USER, reasoning_effort="none")) == Parsed("A")
    for variant in ("mistral", "hermes/text"):
        model = speaker(variant)
        prompt = model.tokenizer.encode_chat([{"role": "user", "content": "<think>[THINK]"}])
        assert model.parse("A", USE, prompt=prompt) == Parsed("A")


@pytest.mark.parametrize("variant", ["hermes", "hermes/text"])
def test_a_message_that_is_continued_goes_on_where_it_was(variant):
    model = speaker(variant)
    for begun, expected in (("<think>" + "so " * 50, Parsed("b", [], " a")), ("So", Parsed(" a</think>b"))):
        messages = [*USER, {"role": "assistant", "content": begun}]
        prompt = model.tokenizer.encode_chat(messages, continue_final_message=True)
        assert model.parse(" a</think>b", USE, prompt=prompt, continues=True) == expected


def test_harmonys_messages_are_kept_apart():
    parts = [("analysis", "A"), ("commentary", "B"), ("analysis", "C"), ("final", "D")]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{name}<|message|>{text}" for name, text in parts)
    assert speaker("harmony").parse(text, ToolUse()) == Parsed("B\n\nD", [], "A\n\nC")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("é!", Parsed("b ", [], "a")), ("a</think>b", Parsed()), ("</tool_call>", Parsed("b é!", [CALL], "a"))],
)
def test_a_stop_string_is_cut_off(stop, expected):
    model = speaker("hermes")
    text = f"<think>a</think>b é!{reply('hermes', calls=[CALL])}"
    ids = model.ids(text[: text.index(stop) + len(stop)])
    for cuts in ([], range(len(ids))):
        assert model.parse(ids, USE, cuts, stops=[stop.encode(), b"b x"]) == expected


def test_reasoning_tokens_are_counted_with_their_markers():
    model = speaker("hermes")
    parser = model.format.parser(model.prompt, USE)
    parser.push(model.ids("<think>abc</think>\n\nde"), last=True)
    assert parser.reasoning_tokens == 5


@variants
def test_a_long_call_is_not_read_again_and_again(variant, monkeypatch):
    unread, cut = [], Reader.cut
    monkeypatch.setattr(Reader, "cut", lambda self, length: unread.append(len(self.text)) or cut(self, length))
    call = ("get", {"city": '<"\n ' * 300})
    model = speaker(variant)
    ids = model.ids(reply(variant.removesuffix("/text"), " " * 300, calls=[call]))
    assert model.parse(ids, USE).calls == [call]
    assert sum(unread) < 8 * len(ids)


def test_a_model_with_nothing_to_parse_has_no_parser():
    model = speaker("llama")
    assert model.format.parser(model.prompt, ToolUse()) is None
    assert model.format.parser(model.prompt, dataclasses.replace(USE, choice="none")) is None


def test_tools_are_refused_if_the_format_is_unknown():
    model = Speaker(STYLES["hermes"].tokenizer(template="{{ tools | tojson }}{{ messages | tojson }}"))
    assert model.format.name is None
    with pytest.raises(InputError, match=r"no format of calls that shardwise knows.*hermes"):
        model.format.grammar(model.prompt, USE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [Tool("a b")]}, "a tool is named 'a b'"),
        ({"tools": [Tool("")]}, "a tool is named ''"),
        ({"tools": [Tool("a"), Tool("a")]}, "two tools are named a"),
        ({"tools": [Tool("a")], "allowed": ["b"]}, "tool_choice names 'b'"),
        ({"choice": "required"}, "no tool to call"),
    ],
)
def test_a_wrong_use_of_tools_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        ToolUse(**options)
