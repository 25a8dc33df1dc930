"""Gemma 4's arguments: JSON with bare keys, and with raw strings between quote tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.tools.json_text import dumped, read_object
from shardwise.tools.lark import Lark, either
from shardwise.tools.reader import Reader, Reading
from shardwise.tools.schemas import Branch, OpaqueError, Schema, members, only_keywords
from shardwise.tools.use import Tool

_BARE_KEY = re.compile(r"[\w$@#.-]+( [\w$@#.-]+)*")
_ANY_KEY = "/[A-Za-z0-9_$.-]+:/"


@dataclass(frozen=True)
class Gemma:
    quote: str

    def read(self, reader: Reader, tool: Tool) -> Reading[str]:
        return read_object(reader, self.quote)

    def rule(self, lark: Lark, schema: Mapping[str, Any]) -> str:
        return _Rules(lark, Schema(schema), self.quote).write()


class _Rules:
    """A value that this notation cannot constrain is written as JSON, which the parser reads too."""

    def __init__(self, lark: Lark, schema: Schema, quote: str) -> None:
        self._lark, self._schema, self._quote = lark, schema, quote
        self._names: dict[int, str] = {}
        self._nodes: list[Any] = []

    def write(self) -> str:
        start = self._name(self._schema.root)
        for node in self._nodes:  # It grows meanwhile. Recursion would be as deep as a chain of references is long.
            try:
                body = " | ".join(map(self._branch, self._schema.branches(node)))
            except OpaqueError:
                body = ""
            if not body:
                body = self._lark.json(self._schema.detached(node))
            self._lark.define(self._names[id(node)], body)
        return start

    def _name(self, node: Any) -> str:
        if id(node) not in self._names:
            self._names[id(node)] = self._lark.reserve()
            self._nodes.append(node)
        return self._names[id(node)]

    def _branch(self, branch: Branch) -> str:
        lark, kind = self._lark, branch["type"]
        if kind == "string":
            return f"{lark.literal(self._quote)} {lark.until(self._quote, lark.raw_string(branch, self._quote))}"
        if "enum" in branch or kind not in ("array", "object"):
            return lark.json(self._schema.detached(branch))
        return self._array(branch) if kind == "array" else self._object(branch)

    def _array(self, branch: Branch) -> str:
        only_keywords(branch, "items", "minItems", "maxItems")
        least, most, items = int(branch.get("minItems", 0)), branch.get("maxItems"), branch.get("items", True)
        if items is False or isinstance(items, list) or most == 0:
            raise OpaqueError("items")
        item = self._name(items)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, branch: Branch) -> str:
        """Keys are in the order in which Gemma's template writes them."""
        named, others = members(branch)
        if others is not False:
            pair = f"{_ANY_KEY} {self._name(others)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        first = rest = '"}"'  # From one member on, when none has been written, and when a comma is due.
        for key, node, is_required in sorted(named, key=lambda member: member.key.lower())[::-1]:
            written = key if _BARE_KEY.fullmatch(key) else dumped(key)
            pair = self._lark.rule(f"{dumped(f'{written}:')} {self._name(node)} {rest}")
            first = pair if is_required else self._lark.rule(either([pair, first]))
            rest = self._lark.rule(f'"," {pair}' if is_required else f'"," {pair} | {rest}')
        return f'"{{" {first}'
