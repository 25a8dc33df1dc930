"""How one model writes reasoning and tool calls, as its chat template shows."""

import contextlib
import re
from collections.abc import Callable, Sequence

from shardwise.errors import InputError
from shardwise.text import Tokenizer
from shardwise.tools.deltas import Deltas
from shardwise.tools.formats import FORMATS, THINKING
from shardwise.tools.harmony import Harmony
from shardwise.tools.lark import Lark
from shardwise.tools.markup import Markup
from shardwise.tools.parser import ReplyParser
from shardwise.tools.reader import Reader
from shardwise.tools.syntax import Marked, Start, Syntax
from shardwise.tools.use import ToolUse

_TAIL = 32  # Tokens, more than a generation prompt's markers take.


class ReplyFormat:
    """Nothing here changes after it is made, so threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._markup = markup = Markup(tokenizer)
        sample, template = tokenizer.tool_sample, tokenizer.template_text
        found = next((each for each in FORMATS if re.search(each.sign, sample)), None)
        thinking = next((each for each in THINKING if each.open in template or each.close in template), None)
        calls = found.calls if found else None
        self._syntax: Syntax = markup.coded(calls if isinstance(calls, Harmony) else Marked(thinking, calls))
        self._reasons = thinking is not None or isinstance(calls, Harmony)
        self.name = found.name if found else None
        ends = map(markup.token, found.end_tokens if found else ())
        self.end_tokens = [token for token in ends if token is not None]

    def grammar(
        self, prompt: Sequence[int], use: ToolUse, content: str | None = None, *, continues: bool = False
    ) -> str | None:
        """Lark for the whole reply, or None if it is free. `content` is a rule of `shardwise.grammar`, for the answer.

        `continues` says that the prompt ends inside the assistant's message.
        """
        if use.tools and self.name is None:
            raise InputError(
                "tools cannot be used with this model, whose chat template shows no format of calls that shardwise "
                f"knows; use a model that writes one of {', '.join(dict.fromkeys(each.name for each in FORMATS))}"
            )
        if content is None and not use.needs_grammar:
            return None
        start = self._start(prompt, continues)
        with contextlib.closing(Lark(self._markup)) as lark:
            return lark.text(self._syntax.rule(lark, start, use, content and lark.rule(content)))

    def parser(
        self,
        prompt: Sequence[int],
        use: ToolUse,
        *,
        texts: Sequence[bytes] | None = None,
        stops: Sequence[bytes] = (),
        continues: bool = False,
    ) -> ReplyParser | None:
        """None if the whole reply is content. `texts` has the bytes of each token, if not the tokenizer's own."""
        if not self._reasons and not (self.name and use.callable):
            return None
        reader, out = Reader(self._markup), Deltas(continues=continues)
        reading = self._syntax.read(reader, out, self._start(prompt, continues), use)
        return ReplyParser(reading, reader, out, self._speller(texts, has_begun=continues), stops)

    def _speller(self, texts: Sequence[bytes] | None, *, has_begun: bool) -> Callable[[int], bytes]:
        def spell(token: int) -> bytes:
            nonlocal has_begun
            data = self._tokenizer.text_bytes(token) or b"" if texts is None else texts[token]
            if data and not has_begun:
                data = self._tokenizer.opening_bytes(token)
            has_begun = has_begun or bool(data) or token in self._markup.codes
            return data

        return spell

    def _start(self, prompt: Sequence[int], continues: bool) -> Start:
        """A message that is continued may have opened its reasoning long ago, after the last control token."""
        first = max(0, len(prompt) - _TAIL)
        if continues:
            control = self._tokenizer.control_tokens
            first = next((place for place in reversed(range(len(prompt))) if prompt[place] in control), 0)
        codes, names = self._markup.codes, self._tokenizer.text_bytes
        pieces = (codes.get(token) or (names(token) or b"\0").decode(errors="replace") for token in prompt[first:])
        return Start("".join(pieces), continues)
