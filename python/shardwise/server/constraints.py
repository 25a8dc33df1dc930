"""Structured output: the form that a client demands of a reply's text."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardwise import _core
from shardwise.grammar import choice_rule, grammar_rule, json_rule, regex_rule
from shardwise.server.errors import ApiError, blaming
from shardwise.server.schema import OpenAiBody, Sampling
from shardwise.server.served import ServedModel

_RULES: dict[str, Callable[[Any, str], str]] = {
    "json": json_rule,
    "regex": regex_rule,
    "choice": choice_rule,
    "grammar": grammar_rule,
}


class Constraint(NamedTuple):
    kind: str  # "json" (a schema), "json_object", "regex", "choice" or "grammar".
    value: Any
    param: str  # The field to blame.

    def rule(self) -> str:
        """The right side of a Lark rule."""
        with blaming(self.param):
            if self.kind == "json_object":
                return json_rule({"type": "object"}, self.param)
            return _RULES[self.kind](self.value, self.param)


def constraint_of(body: OpenAiBody) -> Constraint | None:
    if body.structured_outputs:
        ((kind, value),) = body.structured_outputs.given.items()
        return Constraint(kind, value, f"structured_outputs.{kind}")
    if wrapper := body.response_format.json_schema:
        return Constraint("json", wrapper.definition, "response_format.json_schema.schema")
    return Constraint("json_object", None, "response_format") if body.response_format.type == "json_object" else None


def constrain(model: ServedModel, body: Sampling, requests: Sequence[_core.RequestSpec], lark: str, param: str) -> None:
    """`param` is the field from which the grammar came."""
    for name in ("ignore_eos", "min_tokens"):
        if getattr(body, name):
            message = f"{name} contradicts {param}, which decides where the reply ends; leave one of them out"
            raise ApiError(400, message, param=name, code="invalid_value")
    with blaming(param):
        grammar = model.tokenizer.compile_grammar(lark)
    for request in requests:
        request.constrain(grammar)
