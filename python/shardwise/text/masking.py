"""A caller's values with their text blanked out, for a chat template to show which markup is its own."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

# Some templates build a turn's marker from its role, and so never name the role.
_CHAT_ROLES = ("assistant", "developer", "function", "ipython", "model", "observation", "system", "tool", "user")
ROLES = frozenset({*_CHAT_ROLES, "document", "query"})  # The last two are a reranker's.


class _Blanks(dict[int, str]):
    """For str.translate. A blank is trimmed, split and escaped as JSON just like the character that it hides."""

    def __missing__(self, code: int) -> str:
        letter = chr(code)
        if letter.isspace() or letter in "'\"\\\b":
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


def told_apart(masked: Sequence[dict[str, Any]], originals: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Messages that differ get masks that differ, since Mistral's templates find the last turn by comparing."""
    alike: dict[str, dict[str, int]] = {}
    messages = []
    for mask, original in zip(masked, originals, strict=True):
        seen = alike.setdefault(repr(mask), {})
        number = seen.setdefault(repr(original), len(seen))
        messages.append(mask | {"variant": number} if number else mask)
    return messages


def inert_test(control_names: Collection[str]) -> Callable[[str], bool]:
    """Tells text that holds neither end of any control token, and that a template cannot make a tag of."""
    names = {name.strip().lower() for name in control_names}
    edges = {letter for name in names for letter in (name[:1], name[-1:])}

    def is_inert(text: str) -> bool:
        letters = set(text := text.lower())
        is_plain = all(letter.isascii() or letter.isalnum() for letter in letters)  # A normalizer may change others.
        return is_plain and edges.isdisjoint(letters) and f"<{text}>" not in names

    return is_inert


class Mask:
    """Blanks all text but `words` wherever they stand, and `values` where they are the whole of a string.

    Strings that `is_inert` passes stay too. Templates sort, look up and compare the names in tools and calls.
    """

    def __init__(
        self, words: Collection[str], values: Collection[str], is_inert: Callable[[str], bool] | None = None
    ) -> None:
        self._is_inert = is_inert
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
        if text.lower() in self._values or (self._is_inert and self._is_inert(text)):
            return text
        pieces = self._words.split(text) if self._words else [text]
        pieces[::2] = [piece.translate(self._blanks) for piece in pieces[::2]]
        return "".join(pieces)
