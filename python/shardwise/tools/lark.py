"""Writes a grammar in llguidance's Lark.

Its lexer takes the longest match and never goes back. So raw text is one terminal together with what ends it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardwise import grammar
from shardwise.errors import InputError
from shardwise.tools.json_text import dumped
from shardwise.tools.markup import CODE, Markup
from shardwise.tools.schemas import Branch, OpaqueError

ANY = "/(?s:.*)/"
_MOST_CHARACTERS = 2**21
_MOST_SECONDS = 4  # Of CPU time, to check the schemas of all tools.


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def _free_of(mark: str) -> str:
    """A pattern for text without `mark`, whose first character must occur in it only once.

    Lark's own complement is too costly for llguidance beside a limit on length.
    """
    first, *rest = (f"\\x{{{ord(letter):x}}}" for letter in mark)
    pattern = f"([^{first}{rest.pop()}][^{first}]*)?"
    for letter in reversed(rest):
        pattern = f"([^{first}{letter}][^{first}]*|{letter}{pattern})?"
    return f"[^{first}]*({first}{pattern})*"


class Lark:
    def __init__(self, markup: Markup) -> None:
        self.subject = "the schema"  # What an error blames.
        self._markup = markup
        self._names: dict[tuple[str, str], str] = {}
        self._schemas: dict[str, str] = {}
        self._lazy: dict[str, str] = {}
        self._lines: list[str] = []
        self._reserved = 0
        self._size = 0
        self._checker = grammar.Checker(_MOST_SECONDS)

    def close(self) -> None:
        self._checker.close()

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self, prefix: str = "r") -> str:
        """A name, for a rule that refers to itself."""
        self._reserved += 1
        return f"{prefix}{self._reserved}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        self._spend(len(self._lines[-1]))
        return name

    def _spend(self, size: int) -> None:
        self._size += size
        if self._size > _MOST_CHARACTERS:
            raise InputError(
                f"the grammar of the tools passes {_MOST_CHARACTERS} characters at {self.subject}; "
                "enforce fewer tools, or smaller schemas"
            )

    def rule(self, body: str, prefix: str = "r") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.reserve(prefix), body or '""')
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def check(self, schema: Mapping[str, Any]) -> str:
        """Raises InputError if llguidance cannot enforce the schema, and otherwise gives the body of its rule."""
        key = json.dumps(schema)
        self._spend(len(key))
        if key not in self._schemas:
            self._schemas[key] = grammar.json_rule(schema, self.subject, self._checker)
        return self._schemas[key]

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(self.check(schema))

    def literal(self, text: str) -> str:
        pieces = filter(None, CODE.split(text))
        return " ".join(f"<[{self._markup.tokens[p]}]>" if CODE.match(p) else dumped(p) for p in pieces)

    def without(self, mark: str, text: str = ANY) -> str:
        """`text` is the body of a terminal. No pattern matches a control token, so only a spelling needs excluding."""
        return text if CODE.search(mark) else f"({text}) & /{_free_of(mark.strip())}/"

    def until(self, closer: str, text: str = ANY) -> str:
        """Any text up to the first `closer`, or a `text` that cannot hold it, and then `closer`."""
        if CODE.match(closer):
            return f"{self.terminal(text)} {self.literal(closer)}"
        if text != ANY:
            return self.terminal(f"({text}) {dumped(closer)}")
        if closer not in self._lazy:  # It ends at its first match, and costs the lexer far less than `without`.
            self._lazy[closer] = self.reserve()
            self.define(f"{self._lazy[closer]}[lazy]", f"{ANY} {dumped(closer.lstrip())}")
        return self._lazy[closer]

    def raw_string(self, branch: Branch, closer: str) -> str:
        """The body of a terminal, for `until`, of a string without quotes or escapes."""
        if "enum" in branch:
            if any(closer.strip() in value for value in branch["enum"]):
                raise OpaqueError("enum")
            return either(map(dumped, branch["enum"]))
        if "format" in branch:
            raise OpaqueError("format")
        parts = []
        if "minLength" in branch or "maxLength" in branch:
            most = int(branch["maxLength"]) if "maxLength" in branch else ""
            parts.append(f"/(?s:.{{{int(branch.get('minLength', 0))},{most}}})/")
        if pattern := branch.get("pattern"):  # It may match anywhere, unless it is anchored.
            before, after = ("" if re.search(anchor, pattern) else ANY for anchor in (r"(?<!\[)\^", r"\$"))
            parts.append(f"({before} {grammar.regex_rule(pattern, self.subject, self._checker)} {after})")
        return f"({self.without(closer, ' & '.join(parts))})" if parts else ANY
