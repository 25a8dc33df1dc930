"""Tokens' bytes as text: whole characters, no stop string, and where each token starts."""

from codecs import utf_8_decode
from collections.abc import Sequence

from shardwise.text.stops import stop_free_length

_DROPPED = 16  # Bytes, such as white space, that a tokenizer may have dropped before a token.


def unfinished_character(data: bytes) -> bytes:
    """The last bytes, if they only start a character."""
    return data[utf_8_decode(data, "replace", False)[1] :]


def continues_character(data: bytes) -> bool:
    return data[0] & 0xC0 == 0x80


class Transcript:
    """Holds back half a character, and whatever may turn out to be the start of a stop string.

    The engine searches the same bytes and ends on the token that completes a stop string, so only the last
    `push` can hold one.
    """

    def __init__(self, stops: Sequence[bytes]) -> None:
        self._stops = stops
        self._held = b""
        self._unfinished = b""

    def resume(self, unfinished: bytes) -> None:
        """Goes on from a prompt that ends inside a character. Like the engine, it seeks no stop string there."""
        self._unfinished = unfinished

    def push(self, data: bytes, *, last: bool) -> str:
        data = self._held + data
        end = stop_free_length(self._stops, data, last=last)
        data, self._held = self._unfinished + data[:end], data[end:]
        text, used = utf_8_decode(data, "replace", last)
        self._unfinished = data[used:]
        return text


class StopFinder:
    """Tells which stop string ended a text. It keeps only as much of the text as one can span."""

    def __init__(self, stops: Sequence[bytes]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops))
        self._tail = b""

    def push(self, data: bytes) -> None:
        self._tail = self._tail[-self._longest :] + data

    def found(self, last_token: bytes) -> str | None:
        """A stop string may also be the name of the last token, which then has no text."""
        stops = [stop for stop in self._stops if stop in self._tail or stop == last_token]
        return min(stops, key=self._tail.find).decode() if stops else None


class Cursor:
    """Counts characters. A token that continues a character starts where that character does."""

    def __init__(self, start: int = 0) -> None:
        self._count = start
        self._held = b""

    def advance(self, data: bytes) -> int:
        """Returns the offset of `data`, and moves past it."""
        if self._held and data and not continues_character(data):  # The character before stays broken.
            self._count += len(self._held.decode(errors="replace"))
            self._held = b""
        start, data = self._count, self._held + data
        text, used = utf_8_decode(data, "replace", False)
        self._count += len(text)
        self._held = data[used:]
        return start


def token_offsets(text: str, tokens: Sequence[bytes]) -> list[int]:
    """Where each token of a prompt starts in it. A tokenizer may add tokens and spaces, and drop or change text."""
    data, cursor, offsets = text.encode(), Cursor(), []
    place = reach = 0  # `reach` is how much text the tokens that were not found may stand for.
    for token in tokens:
        bare = token.removeprefix(b" ")
        if data.startswith(token, place):
            end, reach = place + len(token), 0
        elif (start := data.find(bare, place, place + len(bare) + reach + _DROPPED)) >= 0:
            end, reach = start + len(bare), 0
        else:
            end, reach = place, reach + 2 * len(token)
        offsets.append(cursor.advance(data[place:end]))
        place = end
    return offsets
