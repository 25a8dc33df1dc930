"""json_schema, regex, choice and grammar: what is generated fits them, and what cannot be enforced is refused."""

import json
import random
import re
from typing import Literal

import jsonschema
import llguidance.hf
import numpy as np
import pydantic
import pytest
import torch

import constrained
from drafters import build_heads
from processes import SCRIPTS, reports, run_ranks
from reference import load_with
from servers import cache_bytes
from shardwise import grammar
from shardwise.errors import ArgumentError, InputError
from test_speculation import bits, totals

SAMPLED = {"do_sample": True, "temperature": 1.5}
LIST = r"(\[(true|null|[0-9]{1,3})\], ){12}done"
PROMPTS = [[5, 6, 7], [8], list(range(100, 170)), [9, 9]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return constrained.save_model(tmp_path_factory.mktemp("constrained"))


def test_a_thousand_sampled_replies_fit_their_schemas(tiny, load):
    chance = random.Random(0)
    schemas = [constrained.random_schema(chance) for _ in range(200)]
    options = [{"json_schema": schema} for schema in schemas]
    closers = [[[token], 3.0] for token in constrained.tokenizer().convert_tokens_to_ids(list('"}]'))]  # For brevity.
    found = load(tiny).generate(
        ["Go"] * len(schemas), prompt_options=options, num_return_sequences=5, seed=0, sequence_bias=closers, **SAMPLED
    )
    for schema, replies in zip(schemas, found, strict=True):
        validator = jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.FormatChecker(["date", "uuid", "ipv4"])
        )
        for reply in replies:
            assert reply.finish_reason == "stop"
            validator.validate(json.loads(reply.text))
    assert len({reply.text for replies in found for reply in replies}) > 700


@pytest.mark.parametrize("tp", [1, 3])
def test_greedy_tokens_are_the_best_that_llguidance_allows_of_transformers(tiny, load, tp):
    pattern, prompt = r"[a-z ]{20}[0-9]{9}", PROMPTS[0]
    out = load(tiny, tp=tp).generate(prompt, regex=pattern, logprobs=True)
    words = llguidance.hf.from_tokenizer(constrained.tokenizer(), n_vocab=constrained.VOCABULARY)
    matcher = llguidance.LLMatcher(words, f"start: /{pattern}/")
    with torch.no_grad():
        rows = tiny.model(torch.tensor([prompt + out.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for row, token, logprob in zip(rows.numpy(), out.token_ids, out.logprobs, strict=True):
        assert token == np.argmax(np.where(np.frombuffer(matcher.compute_logit_bias(), np.uint8), row, -np.inf))
        assert logprob == pytest.approx(row[token], abs=1e-3)
        matcher.consume_token(token)
    assert out.token_ids[-1] == 0


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)
    model_config = pydantic.ConfigDict(extra="forbid")


CHOICES = ["yes", "yes, sir", "a/b\n(c)|.*", "😀", "<|end|>", ""]
SUMS = r"\d(\+\d){1,3}"


@pytest.mark.parametrize(
    ("constraint", "fits"),
    [
        ({"json_schema": Pet}, Pet.model_validate_json),
        ({"regex": r"\d{3}/\w\n[é值]+\\"}, re.compile(r"\d{3}/\w\n[é值]+\\", re.ASCII).fullmatch),
        ({"choice": CHOICES}, CHOICES.__contains__),
        ({"grammar": 'start: D ("+" D){1,3}\nD: /[0-9]/  // A digit.'}, re.compile(SUMS).fullmatch),
        ({"grammar": 'root ::= d ("+" d){1,3}\r\nd ::= [0-9]\r\n'}, re.compile(SUMS).fullmatch),
    ],
    ids=["pydantic", "regex", "choice", "lark", "gbnf"],
)
def test_each_kind_holds_whole_and_streamed(tiny, load, constraint, fits):
    model = load(tiny)
    replies = model.generate("Go", num_return_sequences=40, seed=0, **SAMPLED, **constraint)
    assert all(fits(reply.text) and reply.finish_reason == "stop" for reply in replies)
    assert len({reply.text for reply in replies}) > 3
    assert fits("".join(chunk.text for chunk in model.stream("Go", **constraint)))


def mixed(model):
    """Constrained requests beside free ones, with every way of sampling."""
    kinds = [{}, SAMPLED, SAMPLED | {"top_k": 5}, SAMPLED | {"top_p": 0.8, "repetition_penalty": 1.3, "logprobs": True}]
    options = [kind | own for kind in kinds for own in ({"regex": LIST}, {"max_new_tokens": 25})]
    return model.generate(PROMPTS * 2, prompt_options=options, seed=list(range(8)))


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 3},
        {"tp": 2, "pp": 2},
        {"speculate": "lookup"},
        {"speculate": "lookup", "drafts": 7, "tp": 2},
        {"speculate": "itself", "drafts": 4},
        {"speculate": "itself", "drafts": 2, "pp": 2},
        {"speculate": "itself", "drafts": 3, "pages": 9, "max_batched_tokens": 23},
        {"pages": 4, "prefix_cache": True},
    ],
    ids=lambda options: "-".join(f"{name}={value}" for name, value in options.items()),
)
def test_ranks_drafts_and_preemption_change_no_bit(tiny, device, options):
    with load_with(tiny, device=device, reproducible=True) as model:
        expected = mixed(model)
        free = model.generate(PROMPTS[1], max_new_tokens=25)
    assert all(re.fullmatch(LIST, reply.text) for reply in expected[::2])
    assert expected[1] == free

    options = {name: tiny.folder if value == "itself" else value for name, value in options.items()}
    if pages := options.pop("pages", None):
        options["kv_cache_bytes"] = cache_bytes(tiny, pages, device)
    with load_with(tiny, device=device, reproducible=True, **options) as model:
        found = mixed(model)
        assert not pages or model._engine.stats().preemptions > 0
    assert bits(found) == bits(expected)
    drafted, accepted = totals(found[::2])
    assert 0 < accepted < drafted or "drafts" not in options


@pytest.mark.parametrize("heads", ["eagle3-midlayer", "dflash-z_lab"])
def test_draft_heads_change_no_bit(tmp_path, device, heads):
    deep = constrained.save_deep_model(tmp_path / "model")
    build_heads(heads, deep, tmp_path / "heads")
    with load_with(deep, device=device, reproducible=True) as model:
        expected = mixed(model)
    with load_with(deep, device=device, reproducible=True, tp=2, speculate=tmp_path / "heads", drafts=3) as model:
        found = mixed(model)
    assert bits(found) == bits(expected)
    assert totals(found[::2])[0] > 0


@pytest.mark.parametrize("pp", [1, 2])
def test_processes_share_the_masks_of_rank_0(tiny, load, device, pp):
    expected = load(tiny, reproducible=True).generate(PROMPTS[:2], regex=LIST, do_sample=True, seed=[0, 1])
    for report in reports(run_ranks(device, 2, SCRIPTS / "constrain.py", tiny.folder, device, pp, LIST)[0]):
        assert report["tokens"] == [each.token_ids for each in expected]


def test_any_of_the_callers_end_tokens_ends_it_and_a_limit_cuts_it(tiny, load):
    model = load(tiny)
    replies = model.generate("Go", regex="ab", eos_token_id=[1, 479], num_return_sequences=30, seed=0, **SAMPLED)
    assert {reply.token_ids[-1] for reply in replies} == {1, 479}
    cut = model.generate("Go", regex="[ab]{50}", max_new_tokens=3)
    assert cut.finish_reason == "length"
    assert re.fullmatch("[ab]+", cut.text)


def test_a_request_that_cannot_go_on_fails_alone(tiny, load):
    model, digits = load(tiny), constrained.tokenizer().convert_tokens_to_ids(list("89"))
    neighbour = model.stream("Go", regex=LIST)
    with pytest.raises(InputError, match="every token that the constraint allows is banned"):
        model.generate("Go", regex="~[89]", suppress_tokens=digits)
    with pytest.raises(
        InputError, match=r"the constraint cannot be enforced after \d+ tokens: its masks take more than 20 ms"
    ):
        model.generate(
            "Go", grammar='start: "~" a\na: a a | a a a | "x" | "x" a | /./', max_new_tokens=2000, suppress_tokens=[0]
        )
    assert re.fullmatch(LIST, "".join(chunk.text for chunk in neighbour))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"regex": "a", "choice": ["a"]}, ArgumentError, "regex and choice each constrain"),
        ({"regex": "a", "min_new_tokens": 3}, InputError, "min_new_tokens=3 could outlast"),
        ({"regex": "a", "eos_token_id": []}, InputError, "needs an end token"),
        ({"regex": "a", "forced_eos_token_id": 0}, InputError, "forced token could break"),
        ({"json_schema": {"$ref": "#"}}, InputError, "cannot be enforced"),
        ({"json_schema": '{"type": "object"}'}, ArgumentError, "json_schema=.* is a str"),
        ({"choice": "yes"}, ArgumentError, "choice=.* is a str"),
    ],
)
def test_options_that_conflict_are_refused(tiny, options, error, message):
    with load_with(tiny, device="cpu") as model, pytest.raises(error, match=message):
        model.generate("Go", **options)


def chain(length):
    definitions = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "null"}}}


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


SELF = {}
SELF["anyOf"] = [SELF, SELF]
REFUSED = {
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "contains": {"type": "array", "contains": {"const": 1}},
    "not": {"not": {"type": "string"}},
    '"if"': {"if": {"const": 1}, "then": {"const": 1}},
    "dependentRequired": {"dependentRequired": {"a": ["b"]}},
    "propertyNames": {"propertyNames": {"maxLength": 3}},
    "oneOf": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    "format: path": {"type": "string", "format": "path"},
    "pattern: .*look-around": {"type": "string", "pattern": "(?=a)b"},
    r"\$ref": {"$ref": "other.json"},
    "minProperties=2": {"properties": {"a": {"type": "object", "minProperties": 2}}},
    r"minimum \(3\) is greater than maximum": {"type": "integer", "minimum": 3, "maximum": 1},
    "enum has the integer 9007199254740993": {"properties": {"id": {"enum": [1, 2**53 + 1]}}},
    "const has the integer 18446744073709551616": {"const": {"id": 2**64}},
    "minimum has the integer 1000": {"type": "integer", "minimum": 10**400},
    "multipleOf=0.1": {"items": {"type": "number", "multipleOf": 0.1, "minimum": 3.47, "maximum": 3.57}},
    "multipleOf=0.3": {"items": {"type": "integer", "multipleOf": 0.3, "minimum": 16.4, "maximum": 17.4}},
    "is not JSON": {"const": float("nan")},
    "characters, and the limit is 262144": {"description": "x" * 2**18},
    "more than 262144 characters": SELF,
    "nested more than 64 deep": nested(100_000),
    "references nest too deep": chain(7000),
    "more than 1 s to compile": {"type": "string", "allOf": [{"pattern": f"a{index}.*b"} for index in range(150)]},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_cause(message):
    with pytest.raises(InputError, match=f"^the schema .*{message}"):
        grammar.json_rule(REFUSED[message], "the schema")


def test_a_long_integer_is_taken_where_it_is_exact_or_ignored():
    assert str(10**18) in grammar.json_rule({"maximum": 10**18, "default": 2**53 + 1}, "the schema")


def test_a_schema_cannot_switch_its_own_checks_off():
    with pytest.raises(InputError, match="uniqueItems"):
        grammar.json_rule({"uniqueItems": True, "x-guidance": {"lenient": True}}, "the schema")


@pytest.mark.parametrize(
    ("rule", "value", "message"),
    [
        (grammar.regex_rule, "a(", "unclosed group"),
        (grammar.regex_rule, "a\\", "ends with a backslash"),
        (grammar.regex_rule, r"(a)\1", "backreferences"),
        (grammar.grammar_rule, "start: missing", "missing"),
        (grammar.grammar_rule, "anything", "neither Lark"),
        (grammar.grammar_rule, "start: a\na[max_tokens=3]: /.*/", "the option max_tokens"),
        (grammar.grammar_rule, "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(5000)), "too complex"),
        (grammar.choice_rule, ["\ud800"], "no character"),
    ],
    ids=range(8),
)
def test_a_wrong_pattern_or_grammar_is_refused_by_its_cause(rule, value, message):
    with pytest.raises(InputError, match=f"^it.*{message}"):
        rule(value, "it")
