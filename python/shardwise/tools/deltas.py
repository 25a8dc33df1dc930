"""The pieces of a reply."""

import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """It comes whole, since a call that breaks off must come back as text, and a stream can take nothing back."""

    index: int
    id: str
    name: str
    arguments: str  # A JSON object.


Delta = Reasoning | Content | ToolCall


class _Trimmer:
    """Holds white space back until text follows it."""

    def __init__(self, *, trims_start: bool) -> None:
        self.trims_start = trims_start
        self.has_text = False
        self.held: list[str] = []

    def push(self, text: str) -> str:
        if self.trims_start and not self.has_text:
            text = text.lstrip()
        if not (solid := text.rstrip()):
            self.held.append(text)
            return ""
        ready, self.held, self.has_text = "".join([*self.held, solid]), [text[len(solid) :]], True
        return ready


class Deltas:
    """Collects pieces. White space around the reasoning and before a call is markup, and is left out."""

    def __init__(self, *, continues: bool) -> None:
        self.calls = 0
        self.is_reasoning = False
        self._reasoning = _Trimmer(trims_start=not continues)
        self._content = _Trimmer(trims_start=False)
        self._ready: list[tuple[type[Reasoning | Content], list[str]] | ToolCall] = []

    def reasoning(self, text: str) -> None:
        self._add(Reasoning, self._reasoning.push(text))

    def content(self, text: str) -> None:
        self._add(Content, self._content.push(text))

    def call(self, name: str, arguments: str) -> None:
        self._ready.append(ToolCall(self.calls, f"call_{secrets.token_hex(12)}", name, arguments))
        self.calls += 1
        self._content.held, self._content.trims_start = [], True

    def new_paragraph(self) -> None:
        """Keeps the texts of two messages in one reply apart."""
        trimmer = self._reasoning if self.is_reasoning else self._content
        if trimmer.has_text:
            trimmer.held = ["\n\n"]

    def finish(self) -> None:
        if not self.calls:
            self._add(Content, "".join(self._content.held))

    def take(self) -> list[Delta]:
        ready, self._ready = self._ready, []
        return [each if isinstance(each, ToolCall) else each[0]("".join(each[1])) for each in ready]

    def _add(self, kind: type[Reasoning | Content], text: str) -> None:
        if not text:
            return
        if self._ready and isinstance(last := self._ready[-1], tuple) and last[0] is kind:
            last[1].append(text)
        else:
            self._ready.append((kind, [text]))
