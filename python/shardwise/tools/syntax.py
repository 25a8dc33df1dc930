"""A reply as reasoning between two markers, then text, then calls between markers. All but gpt-oss write this."""

from dataclasses import dataclass
from typing import Protocol

from shardwise.tools.deltas import Deltas
from shardwise.tools.lark import ANY, Lark, either
from shardwise.tools.markup import MARKER
from shardwise.tools.notations import Call, Envelope, EnvelopeAsSchema, any_call
from shardwise.tools.reader import MalformedError, Reader, Reading
from shardwise.tools.use import ToolUse

_GAP = r"/\n{1,2}/?"  # Models put line breaks around their markers.
_BARE_CALL = r'/[ \t\r\n]*\{[ \t\r\n]*"(name|type)"(?s:.*)/'


def _first_marker(text: str) -> str:
    return found[0] if (found := MARKER.match(text)) else text[0]


@dataclass(frozen=True)
class Start:
    """Where a reply begins."""

    tail: str  # The end of the prompt.
    continues: bool  # The prompt ends inside the assistant's message.


class Syntax(Protocol):
    def read(self, reader: Reader, out: Deltas, start: Start, use: ToolUse) -> Reading[None]: ...

    def rule(self, lark: Lark, start: Start, use: ToolUse, content: str | None) -> str:
        """`content` is the name of the rule for an answer, if that is constrained."""


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str

    def is_open(self, start: Start) -> bool:
        if start.continues:
            return start.tail.rfind(self.open) > start.tail.rfind(self.close)
        return start.tail.rstrip().endswith(self.open)

    def is_over(self, start: Start) -> bool:
        return not self.is_open(start) and (start.continues or start.tail.rstrip().endswith(self.close))

    def read(self, reader: Reader, out: Deltas, start: Start) -> Reading[None]:
        if not self.is_over(start):
            out.is_reasoning = self.is_open(start)
            space = yield from reader.space()
            if not (yield from reader.take(self.open)) and not out.is_reasoning:
                out.content(space)
                return
            out.is_reasoning = True
            out.reasoning(space)
            yield from reader.stream(lambda text: out.reasoning(reader.markup.shown(text)), self.close)
            yield from reader.take(self.close)
            out.is_reasoning = False
        elif start.continues:
            return
        for _ in range(2):
            yield from reader.take("\n")

    def rule(self, lark: Lark, start: Start) -> str:
        if self.is_over(start):
            return "" if start.continues else _GAP
        rest = f"{lark.until(self.close)} {_GAP}"
        return rest if self.is_open(start) else f"({_GAP} {lark.literal(self.open)} {rest})?"


@dataclass(frozen=True)
class Calls:
    """`opening`, then each call between `begin` and `end`, with `separator` between two, and then `closing`.

    A grammar has the white space that these have. The parser takes any.
    """

    call: Call
    begin: str = ""
    end: str = ""
    separator: str = ""
    opening: str = ""
    closing: str = ""

    @property
    def trigger(self) -> str:
        return _first_marker(self.opening + self.begin)

    @property
    def may_be_bare(self) -> bool:
        """Whether a reply may begin with a call, without `opening`."""
        return isinstance(self.call, Envelope) and self.call.is_bare

    def read(self, reader: Reader, out: Deltas, use: ToolUse, *, is_bare: bool = False) -> Reading[None]:
        """Whatever is not part of a whole call comes out as text."""
        reader.record()
        try:
            yield from reader.expect("" if is_bare else self.opening)
            while True:
                yield from reader.expect(self.begin)
                out.call(*(yield from self.call.read(reader, use.callable)))
                reader.record()
                yield from reader.expect(self.end)
                reader.record()
                if not self.opening:  # The next call has a trigger of its own.
                    break
                yield from reader.space()
                if not (yield from reader.at(self.separator.strip() or _first_marker(self.begin or "{"))):
                    break
                yield from reader.expect(self.separator)
            yield from reader.expect(self.closing)
            if self.closing:
                reader.record()
        except MalformedError:
            pass
        out.content(reader.recorded())

    def rule(self, lark: Lark, use: ToolUse, call: Call) -> str:
        """From after the trigger."""
        one = f"{any_call(lark, use, call.rule)} {lark.literal(self.end)}"
        more = f"({lark.literal(self.separator + self.begin)} {one})*" if use.parallel else ""
        head = (self.opening + self.begin).removeprefix(self.trigger)
        return lark.rule(f"{lark.literal(head)} {one} {more} {lark.literal(self.closing)} {_GAP}")


@dataclass(frozen=True)
class Marked:
    thinking: Thinking | None
    calls: Calls | None

    def read(self, reader: Reader, out: Deltas, start: Start, use: ToolUse) -> Reading[None]:
        def content(text: str) -> None:
            out.content(reader.markup.shown(text))

        if self.thinking:
            yield from self.thinking.read(reader, out, start)
        if not self.calls or not use.callable:
            yield from reader.stream(content)
            return
        if self.calls.may_be_bare and not start.continues:
            content((yield from reader.space()))
            if (yield from reader.at("{")):
                yield from self.calls.read(reader, out, use, is_bare=True)
        while (yield from reader.stream(content, self.calls.trigger)):
            yield from self.calls.read(reader, out, use)

    def rule(self, lark: Lark, start: Start, use: ToolUse, content: str | None) -> str:
        thought = self.thinking.rule(lark, start) if self.thinking else ""
        return f"{thought} {either(self._answers(lark, start, use, content))}"

    def _answers(self, lark: Lark, start: Start, use: ToolUse, content: str | None) -> list[str]:
        if not (calls := self.calls) or not use.tools:
            return [content or ANY]
        is_bare, call = calls.may_be_bare and not start.continues, calls.call
        text = f"{ANY} & ~{_BARE_CALL}" if is_bare else ANY
        if is_bare or not use.callable:  # Otherwise the trigger begins a call wherever it stands.
            text = lark.without(calls.trigger, text)
        rules = [] if use.choice == "required" else [content or lark.terminal(text)]
        if use.callable:
            if is_bare and content and isinstance(call, Envelope):
                call = EnvelopeAsSchema(call.key)
            rest = calls.rule(lark, use, call)
            has_text = not content and use.choice == "auto"
            rules.append(f"{lark.until(calls.trigger, text) if has_text else lark.literal(calls.trigger)} {rest}")
            rules += [rest] if is_bare else []
        return rules
