"""The options that constrain a reply, as grammars for the engine."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwise import _core, grammar
from shardwise.errors import ArgumentError
from shardwise.generation.options import CONSTRAINTS
from shardwise.text import Tokenizer, require_tokenizer
from shardwise.tools import ReplyFormat, ToolUse


def _schema_rule(schema: Any, name: str) -> str:
    is_pydantic = isinstance(schema, type) and hasattr(schema, "model_json_schema")
    return grammar.json_rule(schema.model_json_schema() if is_pydantic else schema, name)


_RULES: dict[str, Callable[[Any, str], str]] = {
    "json_schema": _schema_rule,
    "regex": grammar.regex_rule,
    "choice": grammar.choice_rule,
    "grammar": grammar.grammar_rule,
}


class Constraints:
    """For one call, whose prompts mostly share a constraint. Each is checked and compiled once."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[tuple[str, int], tuple[str, Any]] = {}  # With the value, so that its id stays taken.
        self._grammars: dict[str, _core.Grammar] = {}

    @functools.cached_property
    def reply_format(self) -> ReplyFormat:
        assert self._tokenizer is not None
        return ReplyFormat(self._tokenizer)

    def grammar(self, options: Mapping[str, Any], prompt: Sequence[int], *, opens_turn: bool) -> _core.Grammar | None:
        """In a new turn of a chat, the constraint begins after the reasoning."""
        names = [name for name in CONSTRAINTS if options.get(name) is not None]
        if not names:
            return None
        if len(names) > 1:
            raise ArgumentError(f"{' and '.join(names)} each constrain the whole reply; give only one")
        name, value = names[0], options[names[0]]
        tokenizer = require_tokenizer(self._tokenizer, name, "bad_words_ids or suppress_tokens")
        if (name, id(value)) not in self._rules:
            self._rules[name, id(value)] = _RULES[name](value, name), value
        rule = self._rules[name, id(value)][0]
        lark = self.reply_format.grammar(prompt, ToolUse(), rule) if opens_turn else f"start: {rule}"
        assert lark is not None
        if lark not in self._grammars:
            self._grammars[lark] = tokenizer.compile_grammar(lark)
        return self._grammars[lark]
