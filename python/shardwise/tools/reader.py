"""Reads a text that is still growing. Each method is a generator, which yields to wait for more.

Nothing is read twice, and no result depends on where the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from shardwise.tools.markup import Markup

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

_SPACE = re.compile(r"[ \t\r\n]*")


class MalformedError(Exception):
    """What began as a call is none."""


@functools.cache
def _finder(marks: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a mark, as group 1, or else the start of one at the end of the text."""
    starts = sorted({re.escape(mark[:length]) for mark in marks for length in range(len(mark))})
    return re.compile(f"({'|'.join(map(re.escape, marks)) or '(?!)'})|(?:{'|'.join(starts)})\\Z")


class Reader:
    def __init__(self, markup: Markup) -> None:
        self.markup = markup
        self.text = ""  # Not yet read.
        self.has_ended = False
        self._record: list[str] | None = None

    def record(self) -> None:
        """Keeps what is read from here on, in place of what was kept before."""
        self._record = []

    def recorded(self) -> str:
        """Ends the record, and gives it with its markers spelled out."""
        text, self._record = "".join(self._record or ()), None
        return self.markup.spelled(text)

    def cut(self, length: int) -> str:
        text, self.text = self.text[:length], self.text[length:]
        if self._record is not None:
            self._record.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character. Empty at the end."""
        while not self.text and not self.has_ended:
            yield
        return self.text[:1]

    def at(self, literal: str) -> Reading[bool]:
        while len(self.text) < len(literal) and literal.startswith(self.text) and not self.has_ended:
            yield
        return self.text.startswith(literal)

    def take(self, literal: str) -> Reading[bool]:
        if found := (yield from self.at(literal)):
            self.cut(len(literal))
        return found

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """`run` is any number of characters of one class."""
        pieces = []
        while True:
            found = run.match(self.text)
            pieces.append(self.cut(found.end() if found else 0))
            if self.text or self.has_ended:
                return "".join(pieces)
            yield

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def expect(self, literal: str) -> Reading[None]:
        """With any white space before and within it."""
        for letter in "".join(literal.split()):
            yield from self.space()
            if not (yield from self.take(letter)):
                raise MalformedError

    def stream(self, sink: Callable[[str], object], *marks: str) -> Reading[str]:
        """Hands on the text before the first of `marks`. Gives that mark, still unread, or nothing at the end."""
        finder = _finder(marks)
        while True:
            found = finder.search(self.text)
            assert found
            is_last = self.has_ended and not found[1]
            sink(self.cut(len(self.text) if is_last else found.start()))
            if found[1] or is_last:
                return found[1] or ""
            yield

    def before(self, *marks: str) -> Reading[tuple[str, str]]:
        """The text before the first of `marks`, with its markers spelled out, and that mark, still unread."""
        pieces: list[str] = []
        if not (mark := (yield from self.stream(pieces.append, *marks))):
            raise MalformedError
        return self.markup.spelled("".join(pieces)), mark

    def through(self, mark: str) -> Reading[str]:
        text, _ = yield from self.before(mark)
        self.cut(len(mark))
        return text
