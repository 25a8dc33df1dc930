"""gpt-oss's replies: a row of messages, each with a header that names its channel and, for a call, its recipient."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.tools.deltas import Deltas
from shardwise.tools.json_text import read_object
from shardwise.tools.lark import ANY, Lark, either
from shardwise.tools.notations import any_call
from shardwise.tools.reader import MalformedError, Reader, Reading
from shardwise.tools.syntax import Start
from shardwise.tools.use import NAME, ToolUse

_RECIPIENT = re.compile(rf"\bto=({NAME.pattern})", re.ASCII)
_WORDS = re.compile(r"\w+")
_PLAIN_WORDS = ("assistant", "analysis", "commentary", "final", "json", "code")


@dataclass(frozen=True)
class Harmony:
    """A call ends the reply, so there is one at most."""

    start: str = "<|start|>"
    channel: str = "<|channel|>"
    constrain: str = "<|constrain|>"
    message: str = "<|message|>"
    end: str = "<|end|>"

    def read(self, reader: Reader, out: Deltas, start: Start, use: ToolUse) -> Reading[None]:
        if start.continues:
            yield from self._read_text(reader, out)
        while (yield from reader.peek()):
            reader.record()
            pieces: list[str] = []
            yield from reader.stream(pieces.append, self.message)
            yield from reader.take(self.message)
            header = "".join(pieces)
            is_plain = all(map(_is_plain, _WORDS.findall(_RECIPIENT.sub("", header, count=1))))
            if is_plain and (recipient := _RECIPIENT.search(header)):
                yield from self._read_call(reader, out, recipient[1].removeprefix("functions."), use)
            elif is_plain:
                reader.record()
                out.is_reasoning = "analysis" in header
            out.new_paragraph()
            out.content(reader.recorded())
            yield from self._read_text(reader, out)

    def _read_call(self, reader: Reader, out: Deltas, name: str, use: ToolUse) -> Reading[None]:
        if name in use.callable:
            try:
                out.call(name, (yield from read_object(reader)))
            except MalformedError:
                return
            reader.record()

    def _read_text(self, reader: Reader, out: Deltas) -> Reading[None]:
        sink = out.reasoning if out.is_reasoning else out.content
        yield from reader.stream(lambda text: sink(reader.markup.shown(text)), self.end, self.start, self.channel)
        yield from reader.take(self.end)
        out.is_reasoning = False

    def rule(self, lark: Lark, start: Start, use: ToolUse, content: str | None) -> str:
        def header(channel: str) -> str:
            return lark.literal(self.channel + channel + self.message)

        rest = f"{lark.until(self.end)} {lark.literal(f'{self.start}assistant')}"
        answer = content or lark.terminal(ANY)
        call = f"({self._commentary(lark)})? {any_call(lark, use, self._call_rule)}" if use.callable else ""
        if start.continues:
            return f"{rest} {call}" if use.choice == "required" else answer
        rules = [] if use.choice == "required" else [f"{header('final')} {answer}"]
        if call:
            rules.append(call if content or use.choice == "required" else f"({header('commentary')} {rest})? {call}")
        return f"({header('analysis')} {rest})? {either(rules)}"

    def _call_rule(self, lark: Lark, name: str, schema: Mapping[str, Any]) -> str:
        """The model names the recipient after the channel, and its template does so before."""
        kinds = either(map(lark.literal, (" json", f" {self.constrain}json", f"{self.constrain}json")))
        rest = lark.rule(f"({self._commentary(lark)})? {kinds}? {lark.literal(self.message)}")
        return f'" to=functions.{name}" {rest} {lark.json(schema)}'

    def _commentary(self, lark: Lark) -> str:
        return lark.literal(f"{self.channel}commentary")


def _is_plain(word: str) -> bool:
    """A header that max_tokens cuts short holds no text of the model's either."""
    return any(plain.startswith(word.lower()) for plain in _PLAIN_WORDS)
