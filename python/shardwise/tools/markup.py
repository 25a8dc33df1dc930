"""A format's markers in the terms of one tokenizer.

A marker that is a control token stands in text as a lone surrogate, which no decoded bytes can hold. So the token is
markup, and the same spelling in ordinary tokens is text. Any other marker is known by its spelling.
"""

import dataclasses
import re
from typing import Any, TypeVar, cast

from shardwise.text import Tokenizer

_T = TypeVar("_T")

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
CODE = re.compile("([\ud800-\udfff])")
_FIRST_CODE = 0xD800


class Markup:
    def __init__(self, tokenizer: Tokenizer) -> None:
        control = list(tokenizer.control_tokens)
        self._control = dict(zip(tokenizer.token_names(control), control, strict=True))
        self._special = tokenizer.special_tokens
        self.codes: dict[int, str] = {}
        self.tokens: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._texts: dict[int, str] = {}

    def token(self, name: str) -> int | None:
        return self._control.get(name)

    def coded(self, value: _T) -> _T:
        """A string, or a dataclass of them, with each control token as its code."""
        if isinstance(value, str):
            return cast(_T, MARKER.sub(self._code, value))
        if dataclasses.is_dataclass(value):
            fields: dict[str, Any] = {name: self.coded(field) for name, field in vars(value).items()}
            return cast(_T, dataclasses.replace(cast(Any, value), **fields))
        return value

    def _code(self, marker: re.Match[str]) -> str:
        name = marker[0]
        if (token := self.token(name)) is None:
            return name
        code = self.codes.setdefault(token, chr(_FIRST_CODE + len(self.codes)))
        self.tokens[code] = token
        self._names[ord(code)], self._texts[ord(code)] = name, "" if name in self._special else name
        return code

    def spelled(self, text: str) -> str:
        return text.translate(self._names)

    def shown(self, text: str) -> str:
        """Without special tokens, as in any other text of a reply."""
        return text.translate(self._texts)
