"""A reply's tokens as reasoning, content and calls."""

import codecs
from collections import deque
from collections.abc import Callable, Sequence

from shardwise.text.stops import stop_free_length
from shardwise.tools.deltas import Delta, Deltas
from shardwise.tools.reader import Reader, Reading


class ReplyParser:
    """For one reply. Its result is the same however the tokens are cut into pushes."""

    def __init__(
        self, reading: Reading[None], reader: Reader, out: Deltas, spell: Callable[[int], bytes], stops: Sequence[bytes]
    ) -> None:
        """`reading` takes text from `reader`, and gives pieces to `out`."""
        self.reasoning_tokens = 0
        self._reading, self._reader, self._out = reading, reader, out
        self._spell, self._stops = spell, stops
        self._held: deque[tuple[str, bytes]] = deque()  # Each token's code, if it is a marker, and its bytes.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        next(reading, None)

    @property
    def calls(self) -> int:
        return self._out.calls

    def push(self, tokens: Sequence[int], *, last: bool) -> list[Delta]:
        """The engine ends a reply on the token that completes a stop string, so only the last push can hold one."""
        held, codes = self._held, self._reader.markup.codes
        held.extend(filter(any, ((codes.get(token, ""), self._spell(token)) for token in tokens)))
        free = stop_free_length(self._stops, b"".join([data for _, data in held]), last=last)
        while held and len(held[0][1]) <= free:
            code, data = held.popleft()
            free -= len(data)
            was_reasoning = self._out.is_reasoning
            self._feed(self._decoder.decode(b"", final=True) + code if code else self._decoder.decode(data))
            self.reasoning_tokens += was_reasoning or self._out.is_reasoning
        if last:
            self._reader.has_ended = True
            self._feed(self._decoder.decode(held[0][1][:free] if held else b"", final=True))
            self._out.finish()
        return self._out.take()

    def _feed(self, text: str) -> None:
        self._reader.text += text
        next(self._reading, None)
