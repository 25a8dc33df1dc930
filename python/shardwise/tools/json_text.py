"""JSON from a reader. It stays text, so that a number keeps its digits."""

import json
import re
from typing import Any

from shardwise.tools.reader import MalformedError, Reader, Reading

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print values with Python's `str`.

_WORD = re.compile(r"[\w.+-]*")
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}
_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1, ",": 0, ":": 0}


def dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _refuse(_: str) -> None:
    raise MalformedError


def parsed(text: str) -> Any:
    """Every number comes back as a zero of its type, since Python limits an integer's digits."""
    try:
        return json.loads(text, parse_int=lambda _: 0, parse_float=lambda _: 0.0, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise MalformedError from None


def read_string(reader: Reader) -> Reading[str]:
    """From its opening quote on, as it is written."""
    pieces = [reader.cut(1)]
    while True:
        text, mark = yield from reader.before('"', "\\")
        pieces += [text, reader.cut(1)]
        if mark == '"':
            return "".join(pieces)
        yield from reader.peek()
        pieces.append(reader.markup.spelled(reader.cut(1)))


def read_value(reader: Reader, quote: str = "") -> Reading[str]:
    """With `quote`, it also reads Gemma's notation, whose keys are bare and whose strings are raw between quotes."""
    pieces: list[str] = []
    depth = 0
    while depth > 0 or not pieces:
        space = yield from reader.space()
        letter = yield from reader.peek()
        if letter in _DEPTHS:
            depth += _DEPTHS[letter]
            piece = reader.cut(1)
        elif letter == '"':
            piece = (yield from read_string(reader)).translate(_ESCAPES)  # Models write line breaks as they are.
        elif quote and (yield from reader.take(quote)):
            piece = dumped((yield from reader.through(quote)))
        elif quote:
            word, mark = yield from reader.before(*_DEPTHS)
            piece = dumped(word.strip()) if mark == ":" else PYTHON_WORDS.get(word, word)
        elif word := (yield from reader.span(_WORD)):
            piece = PYTHON_WORDS.get(word, word)
        else:
            raise MalformedError
        pieces.append(space + piece if pieces else piece)
    text = "".join(pieces)
    parsed(text)
    return text


def read_object(reader: Reader, quote: str = "") -> Reading[str]:
    yield from reader.space()
    if not (yield from reader.at("{")):
        raise MalformedError
    return (yield from read_value(reader, quote))
