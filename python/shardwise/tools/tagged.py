"""Arguments between tags, as Qwen's XML and GLM have them. A string is raw, so only the schema tells 1 from "1"."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.tools.json_text import PYTHON_WORDS, dumped, parsed, read_string
from shardwise.tools.lark import ANY, Lark, either
from shardwise.tools.reader import MalformedError, Reader, Reading
from shardwise.tools.schemas import Branch, OpaqueError, Schema, members, own_types, type_of
from shardwise.tools.use import Tool

_OBJECT = frozenset({"object"})
_FIRST_LETTERS = {"number": "-0123456789", "integer": "-0123456789", "array": "[", "object": "{"}
_WORDS = {"boolean": [True, False], "null": [None]}
_ANY_KEY = r"/[^<>\s]([^<>\n]*[^<>\s])?/"


class _Value:
    """The spelling of one argument, which the parser and the grammar must agree on."""

    def __init__(self, schema: Schema, node: Any) -> None:
        self._schema, self._node = schema, node
        try:
            self._branches = schema.branches(node)
            self._is_quoted = any("format" in branch for branch in self._branches)
        except OpaqueError:
            self._branches, self._is_quoted = [{"type": name} for name in own_types(node)], True
        self._strings = [branch for branch in self._branches if branch["type"] == "string"]
        self._others = [branch for branch in self._branches if branch["type"] in _FIRST_LETTERS]
        if self._strings and all(len(branch) == 1 for branch in self._strings + self._others):
            self._others = []  # Any text is right, whichever type it is then read as.
        self._json_starts = "".join(_FIRST_LETTERS[branch["type"]] for branch in self._others)

    def may_quote(self, first: str) -> bool:
        """Whether a value with this first character is JSON, whose strings may hold the closing tag."""
        return first in '[{"' and (self._is_quoted or first in self._json_starts)

    def json(self, raw: str) -> str:
        if self._is_quoted or not any(raw in branch.get("enum", ()) for branch in self._strings):
            text = PYTHON_WORDS.get(raw.strip(), raw.strip(" \t\r\n"))
            with contextlib.suppress(MalformedError):
                if self._is_json(parsed(text)):
                    return text
        return dumped(raw)

    def _is_json(self, value: Any) -> bool:
        kind = type_of(value)
        if kind == "string":
            return self._is_quoted
        if not self._strings or (self._is_quoted and len(self._branches) > len(self._strings)):
            return True
        return any(
            value in branch.get("enum", [value]) if kind in _WORDS else True
            for branch in self._branches
            if kind == branch["type"] or (kind, branch["type"]) == ("integer", "number")
        )

    def rule(self, lark: Lark, closer: str) -> str:
        if self._is_quoted or not self._branches:
            return f"{lark.json(self._schema.detached(self._node))} {lark.literal(closer)}"
        texts = [self._string(lark, branch, closer) for branch in self._strings]
        words = [word for b in self._branches if b["type"] in _WORDS for word in b.get("enum", _WORDS[b["type"]])]
        texts += [dumped(spell(word)) for word in words for spell in (dumped, str)]
        rules = [lark.until(closer, ANY if ANY in texts else either(texts))] if texts else []
        if self._others:
            rules.append(f"{lark.json(self._schema.detached({'anyOf': self._others}))} {lark.literal(closer)}")
        return lark.rule(either(rules))

    def _string(self, lark: Lark, branch: Branch, closer: str) -> str:
        """It must not begin like JSON of another type in the union, since it would be read so and might not fit."""
        text = lark.raw_string(branch, closer)
        if "enum" in branch or not self._json_starts:
            return text
        return rf"({lark.without(closer, text)} & ~/[ \t\r\n]*[{re.escape(self._json_starts)}](?s:.*)/)"


def _object(schema: Schema) -> Branch:
    branches = schema.branches(schema.root, _OBJECT)
    if len(branches) != 1:
        raise OpaqueError("anyOf")
    return branches[0]


def _declared(schema: Schema, key: str) -> Any:
    try:
        branch = _object(schema)
    except OpaqueError:
        branch = schema.root
    named = branch.get("properties")
    return named[key] if isinstance(named, Mapping) and key in named else branch.get("additionalProperties") or True


@dataclass(frozen=True)
class Tagged:
    """Each argument is `key_open`, its key, `key_close`, `value_open`, its value, `value_close` and `after`."""

    key_open: str
    key_close: str
    value_open: str
    value_close: str
    after: str
    end: str

    def read(self, reader: Reader, tool: Tool) -> Reading[str]:
        schema = Schema(tool.parameters or {})
        values: dict[str, str] = {}
        while True:
            yield from reader.space()
            if (yield from reader.take(self.end)):
                return f"{{{', '.join(f'{dumped(key)}: {text}' for key, text in values.items())}}}"
            yield from reader.expect(self.key_open)
            key = (yield from reader.through(self.key_close)).strip()
            yield from reader.expect(self.value_open)
            value = _Value(schema, _declared(schema, key))
            values[key] = value.json((yield from self._read_raw(reader, value)))

    def _read_raw(self, reader: Reader, value: _Value) -> Reading[str]:
        closer = self.value_close.lstrip()
        padding = self.value_close.removesuffix(closer)
        pieces = [(yield from reader.space())]
        marks = (closer, '"') if value.may_quote((yield from reader.peek())) else (closer,)
        while True:
            text, mark = yield from reader.before(*marks)
            pieces.append(text)
            if mark == closer:
                reader.cut(len(closer))
                return "".join(pieces).removeprefix(padding).removesuffix(padding)
            pieces.append((yield from read_string(reader)))

    def rule(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        parts = Schema(schema)
        named, others = members(_object(parts))
        middle, after, rules = self.key_close + self.value_open, lark.literal(self.after), []
        for key, node, is_required in named:
            if key != key.strip() or self.key_close in key:
                raise OpaqueError(f"properties, which has the key {key!r:.80}")
            value = _Value(parts, node).rule(lark, self.value_close)
            rules.append(f"({lark.literal(self.key_open + key + middle)} {value} {after}){'' if is_required else '?'}")
        if others is not False:
            value = _Value(parts, others).rule(lark, self.value_close)
            key = lark.until(self.key_close, _ANY_KEY)
            rules.append(f"({lark.literal(self.key_open)} {key} {lark.literal(self.value_open)} {value} {after})*")
        return lark.rule(" ".join([*rules, lark.literal(self.end)]))
