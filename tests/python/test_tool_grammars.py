"""Whatever a grammar allows parses to calls that fit, and it allows what a model would write."""

import json
import random
import re
import subprocess

import jsonschema
import pytest

from reply_formats import USER, VARIANTS, speaker
from reply_styles import STYLES, reply
from shardwise.errors import InputError
from shardwise.grammar import json_rule, regex_rule
from shardwise.tools import Tool, ToolUse

WALKS = 6
STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, NULL]}}, "required": ["next"]}


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


# Each with arguments that fit it, their keys in alphabetical order.
SCHEMAS = {
    "none": (None, {}),
    "scalars": (
        closed(
            a=STRING, b={"type": "integer", "minimum": 3, "maximum": 40}, c={"type": "boolean"}, d={"type": "number"}
        ),
        {"a": 'one\n"two" \\ <b>é</b>', "b": 12, "c": False, "d": -0.5},
    ),
    "optional": (closed(["b"], a=STRING, b=STRING, bb=INTEGER, c=NULL), {"b": "", "c": None}),
    "enums": (
        closed(
            a={"enum": ["1", "null", "x y", "", 2, True]},
            b={"const": "true"},
            c={"type": "string", "enum": ["a", "ab"]},
        ),
        {"a": "x y", "b": "true", "c": "a"},
    ),
    "strings": (
        closed(
            a={"type": "string", "minLength": 2, "maxLength": 4},
            b={"type": "string", "pattern": r"^\d{2}-[a-c]+$"},
            c={"type": "string", "pattern": "12", "maxLength": 5},
            d={"type": "string", "minLength": 1, "maxLength": 5000},
        ),
        {"a": "123", "b": "12-ab", "c": "a12", "d": "<<a> </param>"},
    ),
    "unions": (
        closed(
            a={"type": ["string", "null"]},
            b={"anyOf": [STRING, {"type": "integer", "minimum": 50}]},
            c={"anyOf": [{"type": "array", "items": INTEGER, "minItems": 2}, STRING, {"const": False}]},
            d={"type": ["string", "integer"]},
            e={},
        ),
        {"a": None, "b": 51, "c": [1, 2], "d": "3 apples", "e": {"k": [True]}},
    ),
    "nested": (
        closed(
            a={"type": "array", "items": closed(["k"], k=STRING, n=INTEGER), "minItems": 1, "maxItems": 2},
            b={"$ref": "#/$defs/node"},
            c={"type": "object", "additionalProperties": INTEGER},
            d={"anyOf": [closed(k=INTEGER), closed(k={"type": "number", "maximum": -1}, m=STRING)]},
        )
        | {"$defs": {"node": NODE}},
        {"a": [{"k": "v"}, {"k": "w", "n": 1}], "b": {"next": {"next": None}}, "c": {"x": 1}, "d": {"k": -2, "m": ""}},
    ),
    "recursive": (closed([], child={"$ref": "#"}, **{"my key": INTEGER}), {"child": {"my key": 1}}),
    "map": ({"type": "object", "additionalProperties": {"type": "boolean"}}, {"x": True, "y": False}),
    "as_json": (
        closed(
            a={"type": "string", "format": "date"},
            b={"oneOf": [STRING, INTEGER]},
            c={"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
            d={"type": "string", "enum": ["a", "12"], "minLength": 2},
        ),
        None,
    ),
}
WEATHER, CALL = Tool("get", parameters=closed(city=STRING)), ("get", {"city": "Oslo"})
TIME, OTHER_CALL = Tool("get_time", parameters=closed(zone=INTEGER)), ("get_time", {"zone": 1})
ANSWER = closed(name=STRING, n=INTEGER)

variants = pytest.mark.parametrize("variant", VARIANTS)
styles = pytest.mark.parametrize("style", STYLES)


def walks(model, use, content=None, count=WALKS):
    matcher, chance = model.matcher(use, content), random.Random(0)
    replies = [ids for _ in range(count) if (ids := model.walk(matcher, chance)) is not None]
    assert len(replies) > count // 2
    return [(model.parse(ids, use), model.tokenizer.decode(ids, special=True)) for ids in replies]


def assert_fits(calls, use, text):
    for name, arguments in calls:
        schema = use.callable[name].parameters or closed()
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        assert validator.is_valid(arguments), text


@variants
def test_a_forced_call_fits_its_schema(variant):
    for name, (schema, _) in SCHEMAS.items():
        use = ToolUse([Tool(name, parameters=schema), WEATHER], "required", allowed=[name], parallel=False)
        for parsed, text in walks(speaker(variant), use):
            assert (len(parsed.calls), parsed.content) == (1, ""), text
            assert_fits(parsed.calls, use, text)


@variants
def test_a_forced_call_may_be_written_as_the_model_would(variant):
    model, style = speaker(variant), variant.removesuffix("/text")
    for name, (schema, arguments) in SCHEMAS.items():
        if arguments is not None:
            use = ToolUse([Tool(name, parameters=schema), WEATHER], "required")
            calls = [(name, arguments), CALL][: 1 if style == "harmony" else 2]
            text = reply(style, calls=calls, reasoning="Hm.")
            assert model.allows(text, use), text
            assert model.parse(text, use).calls == calls


@variants
def test_strict_tools_leave_the_model_its_choice(variant):
    model, style = speaker(variant), variant.removesuffix("/text")
    use = ToolUse([Tool("get", parameters=WEATHER.parameters, strict=True), TIME])

    def allows(*calls):
        return model.allows(reply(style, "So.", calls=calls, reasoning="Hm."), use)

    assert allows()
    assert allows(CALL)
    assert allows(("get_time", {"free": ["x", 1]}))
    assert not allows(("get", {"town": "Oslo"}))
    assert not allows(("put", {}))
    found = [(call, text) for parsed, text in walks(model, use, count=WALKS * 6) for call in parsed.calls]
    assert found
    for call, text in found:
        assert_fits([call] if call[0] == "get" else [], use, text)


@variants
def test_choices_bar_the_calls_that_they_do_not_want(variant):
    model, style = speaker(variant), variant.removesuffix("/text")
    tools = [WEATHER, TIME]
    text, one, other, two = (
        reply(style, "" if calls else "So.", calls=calls) for calls in ([], [CALL], [OTHER_CALL], [CALL, CALL])
    )
    for use, allowed in (
        (ToolUse(tools, "none"), [text]),
        (ToolUse(tools, allowed=["get"], parallel=False), [text, one]),
        (ToolUse(tools, parallel=False), [text, one, other]),
        (ToolUse(tools, "required", parallel=False), [one, other]),
    ):
        assert [each for each in (text, one, other, two) if model.allows(each, use)] == allowed


def test_a_bare_call_is_constrained_too():
    model, call = speaker("llama"), '{"name": "get", "parameters": {"city": "Oslo"}}'
    strict = ToolUse([Tool("get", parameters=WEATHER.parameters, strict=True)])
    assert model.allows(call, strict)
    assert model.allows('{"city": 1}', strict)
    assert not model.allows(call.replace('"Oslo"', "1"), strict)
    assert not model.allows(f" {call}", ToolUse([WEATHER], "none"))
    assert model.allows(call, strict, json_rule(ANSWER, "x"))


@variants
def test_a_constraint_on_the_content_begins_after_the_reasoning(variant):
    model, style = speaker(variant), variant.removesuffix("/text")
    for parsed, text in walks(model, ToolUse(), regex_rule(" ?a+", "x")):
        assert re.fullmatch(" ?a+", parsed.content), text
    rule, use, answer = json_rule(ANSWER, "x"), ToolUse([WEATHER]), json.dumps({"name": "Ada", "n": 1})
    assert model.allows(reply(style, answer, reasoning="No JSON here."), use, rule)
    assert model.allows(reply(style, calls=[CALL]), use, rule)
    assert not model.allows(reply(style, "So."), use, rule)
    for parsed, text in walks(model, use, rule):
        assert parsed.calls or jsonschema.Draft202012Validator(ANSWER).is_valid(json.loads(parsed.content)), text


@pytest.mark.parametrize("style", ["hermes", "qwen-xml", "gemma4", "deepseek-v3.1", "glm-4.7"])
def test_reasoning_that_is_switched_off_cannot_begin(style):
    model, rule = speaker(style), regex_rule("a", "x")
    prompt = model.tokenizer.encode_chat(USER, reasoning_effort="none")
    assert model.allows("a", ToolUse(), rule, prompt=prompt)
    assert not model.allows(reply(style, "a", reasoning="Hm."), ToolUse(), rule, prompt=prompt)


@styles
def test_a_free_request_has_no_grammar(style):
    model = speaker(style)
    assert model.format.grammar(model.prompt, ToolUse([WEATHER])) is None
    assert model.format.grammar(model.prompt, ToolUse(choice="none", parallel=False)) is None


@pytest.mark.parametrize(
    ("style", "schema", "keyword"),
    [
        *((style, closed(a={"type": "array", "uniqueItems": True}), "uniqueItems") for style in ("hermes", "gemma4")),
        ("hermes", STRING, "the type string"),
        ("qwen-xml", {"anyOf": [closed(a=STRING), closed(b=STRING)]}, "anyOf"),
        ("glm-4.7", {"type": "object", "patternProperties": {"^a": STRING}}, "patternProperties"),
        ("qwen-xml", closed(**{"a>b": STRING}), "'a>b'"),
        ("qwen-xml", closed(a={"enum": ["</parameter>"]}), "enum"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_keyword(style, schema, keyword):
    model, tools = speaker(style), [Tool("get", parameters=schema)]
    with pytest.raises(InputError, match=f"the tool get.*{keyword}"):
        model.format.grammar(model.prompt, ToolUse(tools, "required"))
    assert model.format.grammar(model.prompt, ToolUse(tools, parallel=False))


@pytest.mark.parametrize("style", ["hermes", "qwen-xml", "gemma4", "harmony"])
def test_many_tools_make_one_grammar(style):
    schemas = [closed(a=STRING, n={"type": "integer", "maximum": index}) for index in range(24)]
    strict = [Tool(f"f{index}", parameters=schema, strict=True) for index, schema in enumerate(schemas)]
    use = ToolUse([*strict, *(Tool(f"g{index}") for index in range(1000))])
    assert speaker(style).allows(reply(style, calls=[("f9", {"a": "", "n": 9})]), use)
    assert not speaker(style).allows(reply(style, calls=[("f9", {"a": "", "n": 10})]), use)


def test_definitions_that_each_argument_repeats_meet_a_limit():
    schema = closed(**{f"k{index}": {"type": "array", "items": {"$ref": "#/$defs/big"}} for index in range(100)})
    schema["$defs"] = {"big": {"const": "x" * 50_000}}
    model = speaker("qwen-xml")
    with pytest.raises(InputError, match="passes 2097152 characters at the schema of the tool get"):
        model.format.grammar(model.prompt, ToolUse([Tool("get", parameters=schema)], "required"))


@pytest.mark.parametrize("style", ["hermes", "qwen-xml"])
def test_the_patterns_of_all_tools_share_one_trial_process(style, monkeypatch):
    model, started, start = speaker(style), [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    tools = [Tool(f"f{index}", parameters=closed(a=STRING | {"pattern": f"^x{index}$"})) for index in range(30)]
    assert model.allows(reply(style, calls=[("f29", {"a": "x29"})]), ToolUse(tools, "required"))
    (process,) = started
    assert process.returncode is not None


def test_schemas_that_each_compile_in_time_are_refused_together(monkeypatch):
    monkeypatch.setattr("shardwise.tools.lark._MOST_SECONDS", 1)
    slow = closed(**{f"k{count}": STRING | {"pattern": rf"^\p{{L}}\p{{Lu}}\p{{Ll}}{count}$"} for count in range(20)})
    model, tools = speaker("hermes"), [Tool(f"f{n}", parameters=closed(**{f"k{n}": slow})) for n in range(1024)]
    assert model.format.grammar(model.prompt, ToolUse(tools[:1], "required"))
    with pytest.raises(InputError, match=r"the tool f\d+ is too complex.* with those before it"):
        model.format.grammar(model.prompt, ToolUse(tools, "required"))
