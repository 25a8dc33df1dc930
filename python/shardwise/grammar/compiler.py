"""From a grammar's text to the form that the engine follows."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shardwise import _core

_NO_TEXT = b"\xff"  # llguidance lets no pattern match a token that starts with this byte.


class Compiler:
    """For one tokenizer. Any number of threads may use it at once, and it releases the GIL while it works."""

    def __init__(self, token_bytes: Sequence[bytes], markup: Collection[int]) -> None:
        """The tokens of `markup` are not text: a grammar allows one only by naming it, as in `<[id]>`."""
        from llguidance import _lib

        tokens = [_NO_TEXT + text if token in markup else text for token, text in enumerate(token_bytes)]
        self._compiler = _core.GrammarCompiler(_lib.__file__, _core.TokenTable(tokens))

    def compile(self, lark: str) -> _core.Grammar:
        """Raises InputError if the grammar is wrong or too complex."""
        return self._compiler.compile(lark)
