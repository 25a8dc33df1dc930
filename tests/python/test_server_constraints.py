"""Structured output on the server, from a model with random weights, which fits nothing by itself."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from servers import NAME, tokenizer

pytest_plugins = ["server_fixtures"]

HI = [{"role": "user", "content": "Hi"}]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    name: str = pydantic.Field(max_length=6)
    age: int | None = pydantic.Field(ge=0, le=30)


SCHEMA = Pet.model_json_schema() | {"additionalProperties": False}


def is_pet(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


def is_object(text):
    return isinstance(json.loads(text), dict)


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


CLOSING = {"logit_bias": {str(token): 6 for token in tokenizer().convert_tokens_to_ids(list('"}]'))}}
CONSTRAINTS = [
    (schema_format(SCHEMA), is_pet),
    ({"response_format": {"type": "json_object"}, **CLOSING}, is_object),
    ({"structured_outputs": {"json": SCHEMA}}, is_pet),
    ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, is_pet),
    ({"structured_outputs": {"json_object": True}, **CLOSING}, is_object),
    ({"structured_outputs": {"regex": r"é\d{3}"}}, re.compile(r"é\d{3}").fullmatch),
    ({"structured_outputs": {"choice": ["yes", "n|o"]}}, ["yes", "n|o"].__contains__),
    ({"structured_outputs": {"grammar": 'root ::= "(" [a-c] ")"'}}, re.compile(r"\([a-c]\)").fullmatch),
]


@pytest.mark.parametrize(("fields", "fits"), CONSTRAINTS)
def test_every_choice_fits_in_chats_and_completions_whole_and_streamed(server, fields, fits):
    options = {"n": 3, "seed": 0, "max_tokens": 2000, "extra_body": fields}
    chats, completions = (
        server.chat(messages=HI, **options).choices,
        server.complete(prompt=["a", "b"], **options).choices,
    )
    assert {choice.finish_reason for choice in chats + completions} == {"stop"}
    texts = [choice.message.content for choice in chats]
    assert all(fits(text) for text in texts + [choice.text for choice in completions])
    deltas = [chunk.choices[0] for chunk in server.chat(messages=HI, stream=True, **options)]
    assert ["".join(each.delta.content for each in deltas if each.index == index) for index in range(3)] == texts


def test_the_clients_helpers_parse_a_reply(server):
    completions, fields = server.openai.chat.completions, {"model": NAME, "messages": HI, "response_format": Pet}
    pet = completions.parse(**fields, seed=1).choices[0].message.parsed
    assert isinstance(pet, Pet)
    with completions.stream(**fields, seed=1) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == pet
    with pytest.raises(openai.LengthFinishReasonError):
        completions.parse(**fields, max_tokens=3)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/absent"}, "/absent"),
        (nested(100), "nested more than"),
        ({"enum": [f"{number:020}" for number in range(20_000)]}, "make it smaller"),
    ],
    ids=["keyword", "reference", "deep", "large"],
)
def test_a_schema_that_cannot_be_enforced_gets_a_400_before_any_event(server, schema, words):
    steps = server.wait_until_idle()["steps_total"]
    for ask, fields in [(server.chat, {"messages": HI}), (server.complete, {"prompt": "a"})]:
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            ask(**fields, stream=True, extra_body=schema_format(schema))
        assert caught.value.param == "response_format.json_schema.schema"
    assert server.wait_until_idle()["steps_total"] == steps


def test_a_schema_in_a_text_is_measured_before_it_is_parsed(server):
    with pytest.raises(openai.BadRequestError, match="it has 300000 characters"):
        server.chat(messages=HI, extra_body={"structured_outputs": {"json": "[]," * 100_000}})


def test_slow_grammars_keep_no_other_request_waiting(server, monkeypatch):
    released, compile_grammar = threading.Event(), server.served.tokenizer.compile_grammar
    monkeypatch.setattr(
        server.served.tokenizer,
        "compile_grammar",
        lambda lark: ("quick" in lark or released.wait(60)) and compile_grammar(lark),
    )
    with ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(server.chat, messages=HI, **schema_format(SCHEMA)) for _ in range(8)]
        server.wait_for(queue_length=8)
        assert server.chat(messages=HI, max_tokens=1).choices
        other = {"extra_headers": {"x-api-key": "other"}, "extra_body": {"structured_outputs": {"regex": "quick"}}}
        assert server.chat(messages=HI, **other).choices[0].message.content == "quick"
        assert not any(future.done() for future in slow)
        released.set()
        assert all(is_pet(future.result().choices[0].message.content) for future in slow)
