"""A caller's values with their text blanked out, for a chat template to show which markup is its own."""

import dataclasses
import numbers
import re
from collections.abc import Collection, Mapping
from typing import Any

# Some templates build a turn's marker from its role, and so never name the role.
ROLES = frozenset({"assistant", "developer", "function", "ipython", "model", "observation", "system", "tool", "user"})


class _Blanks(dict[int, str]):
    """For str.translate. A blank is trimmed, split and escaped as JSON just like the character that it hides."""

    def __missing__(self, code: int) -> str:
        letter = chr(code)
        if letter.isspace() or letter in '"\\\b':
            blank = letter
        elif code < 0x20 or code > 0xFFFF:
            blank = "\0" if code < 0x20 else "\N{GRINNING FACE}"
        elif letter.isalnum() or letter == "_":
            blank = "x" if letter.isascii() else "é"
        else:
            blank = "~" if letter.isascii() else "¬"
        self[code] = blank
        return blank


def blanked(text: str) -> str:
    return text.translate(_Blanks())


class Mask:
    """Blanks all text but `words` wherever they stand, and `values` where they are the whole of a string."""

    def __init__(self, words: Collection[str], values: Collection[str]) -> None:
        longest_first = sorted(words, key=len, reverse=True)
        self._words = re.compile(f"({'|'.join(map(re.escape, longest_first))})", re.IGNORECASE) if words else None
        self._values = values
        self._blanks = _Blanks()

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        masked: dict[str, Any] = self.value(message)
        role = message["role"]
        return masked | {"role": role} if isinstance(role, str) and role.lower() in ROLES else masked

    def value(self, value: Any) -> Any:
        if value is None or isinstance(value, numbers.Number):
            return value
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return {self._key(key): self.value(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            entries = [self.value(entry) for entry in value]
            return entries if isinstance(value, list) else tuple(entries)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.value(dataclasses.asdict(value))
        for conversion in ("model_dump", "tolist"):  # Of pydantic and of NumPy.
            if hasattr(value, conversion):
                return self.value(getattr(value, conversion)())
        return self._text(str(value))

    def _key(self, key: Any) -> Any:
        return key if isinstance(key, str) and key.isascii() and key.isidentifier() else self.value(key)

    def _text(self, text: str) -> str:
        if text.lower() in self._values:
            return text
        pieces = self._words.split(text) if self._words else [text]
        pieces[::2] = [piece.translate(self._blanks) for piece in pieces[::2]]
        return "".join(pieces)
