"""For the tests of the Responses and Messages routes: a model's script, and strict readers of replies."""

import json

import anthropic
import pydantic

import scripted

STYLE = "hermes"
THOUGHT = "Look it up, s'il vous plaît."
ANSWER = 'It is a "fine" day ☀.\nEnjoy it.'
PLACE = {"city": "Nice", "days": 2}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}},
    "required": ["city"],
    "additionalProperties": False,
}
SCRIPTS = {
    "Hello": ANSWER,
    "Ponder": scripted.reply(STYLE, ANSWER, reasoning=THOUGHT),
    "Paris": scripted.reply(STYLE, reasoning=THOUGHT, calls=[("get_weather", {"city": "Lyon"})]),
    "Both": scripted.reply(STYLE, "One moment.", calls=[("get_weather", {"city": c}) for c in ("Oslo", "Rome")]),
    "sunny": ANSWER,
    "Plan": json.dumps(PLACE),
    "Extract": scripted.reply(STYLE, calls=[("Place", PLACE)]),
    "Nested": scripted.reply(STYLE, calls=[("mcp__sky__get_weather", {"city": "Lyon"})]),
    "Broken": '<tool_call>\n{"name": "get_weather", "argu',
    "Huge": '<tool_call>\n{"name": "get_weather", "arguments": {"é": [1e999, 0.12345678901234567891]}}\n</tool_call>',
    "Misfit": scripted.reply(STYLE, calls=[("get_weather", {"town": "Lyon"})]),
}


class Place(pydantic.BaseModel):
    city: str
    days: int


def anthropic_client(server, key="none"):
    url = f"http://127.0.0.1:{server.port}"
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=120, open_telemetry=False)


def _undeclared(value):
    if isinstance(value, list):
        return set().union(*map(_undeclared, value))
    if not isinstance(value, pydantic.BaseModel):
        return set()
    return set(value.model_extra or ()) | _undeclared([getattr(value, name) for name in type(value).model_fields])


def check_type(kind, document, beyond=()):
    """The clients themselves validate nothing. `beyond` are the fields that may be there though `kind` lacks them."""
    assert _undeclared(kind.model_validate_json(json.dumps(document), strict=True)) <= set(beyond)
    return document


def named_events(content):
    """The documents of a stream, each of which must come under the name of its type."""
    *found, rest = content.decode("ascii").split("\n\n")
    assert rest == ""
    documents = []
    for name, data in (event.split("\n") for event in found if not event.startswith(":")):
        documents.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {documents[-1]['type']}"
    return documents


def post(server, path, body):
    response, content = server.ask("POST", path, body)
    assert response.status == 200, content
    return named_events(content) if body.get("stream") else json.loads(content)


def without(names, value):
    if isinstance(value, dict):
        return {name: without(names, member) for name, member in value.items() if name not in names}
    return [without(names, member) for member in value] if isinstance(value, list) else value
