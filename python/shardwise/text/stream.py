"""New tokens as text."""

from codecs import utf_8_decode
from collections.abc import Sequence

from shardwise.text.tokenizer import Tokenizer

_MARK = "\N{REPLACEMENT CHARACTER}"
_LONGEST_UNFINISHED = 3  # Bytes of a character.


class TextStream:
    """Turns new tokens into the text that they add to a prompt, never splitting a character.

    It joins the tokens' bytes, because a byte-fallback decoder answers one cut character by replacing all the
    characters of its run. With no prompt, the text is that of the new tokens alone, as a chat's reply is.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._has_begun = False
        tail = b""
        for token in reversed(prompt):
            if (data := tokenizer.text_bytes(token)) is not None:
                self._has_begun, tail = True, data + tail
            if len(tail) >= _LONGEST_UNFINISHED:
                break
        self._held = tail[utf_8_decode(tail, "replace", False)[1] :]
        self._holds_prompt = bool(self._held)

    def push(self, tokens: Sequence[int], *, last: bool) -> str:
        pieces = [self._held]
        for token in tokens:
            if (piece := self._tokenizer.text_bytes(token)) is not None:
                pieces.append(piece if self._has_begun else self._tokenizer.opening_bytes(token))
                self._has_begun = True
        data = b"".join(pieces)
        text, used = utf_8_decode(data, "replace", last)
        self._held = data[used:]
        if text and self._holds_prompt:
            self._holds_prompt = False
            if not data.startswith(_MARK.encode()):  # A character that the prompt left broken is no new text.
                return text.removeprefix(_MARK)
        return text
