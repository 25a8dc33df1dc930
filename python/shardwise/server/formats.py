"""The JSON of the two routes' replies.

It is written as text, since all but a few bytes of a chunk are the same for a whole stream. A token's logprobs are
written when it arrives, so a large reply is never a tree of objects, and never encoded in one long pause.
"""

import abc
import itertools
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardwise import _core
from shardwise.server.served import ServedModel

Entry = tuple[str, ...]  # The logprobs of one token or of a run of them, as a fragment for each of the format's lists.

_GAP = "\0"  # Marks where a long part goes. JSON never holds this character bare.


def merged(entries: Sequence[Entry]) -> Entry:
    return tuple(map(",".join, zip(*entries, strict=True)))


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


@dataclass(slots=True)
class Piece:
    """A choice, or the next part of one."""

    index: int
    text: str
    logprobs: list[Entry] | None
    finish_reason: str | None


@dataclass
class WrittenChoice:
    """The pieces of a choice so far. They take no more memory than in the reply."""

    text: bytearray = field(default_factory=bytearray)
    lists: list[bytearray] = field(default_factory=list)  # One for each fragment of an entry.
    has_logprobs: bool = False
    finish_reason: str | None = None

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.lists))

    def add(self, piece: Piece) -> None:
        self.text += _escaped(piece.text).encode()
        self.has_logprobs, self.finish_reason = piece.logprobs is not None, piece.finish_reason
        if not piece.logprobs:
            return
        fragments = [fragment.encode() for fragment in merged(piece.logprobs)]
        if not self.lists:
            self.lists = [bytearray(fragment) for fragment in fragments]
            return
        for written, fragment in zip(self.lists, fragments, strict=True):
            written.extend(b"," + fragment)


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def json(self) -> str:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        details = {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}}
        return json.dumps({**counts, "total_tokens": sum(counts.values()), **details}, separators=(",", ":"))


def _number(logprob: float) -> str:
    return repr(max(logprob, -9999.0))  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Format(abc.ABC):
    """Of one reply."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, model: ServedModel) -> None:
        self.id = self.ID_PREFIX + secrets.token_hex(12)
        self._token_names = model.token_names
        self._head = f'"id":"{self.id}","created":{int(time.time())},"model":{json.dumps(model.name)}'

    def whole(self, choices: Sequence[WrittenChoice], usage: Usage) -> Iterator[bytes | bytearray]:
        """The reply in parts, among which are the choices' own buffers."""
        frames = []
        for index, choice in enumerate(choices):
            gaps = [(_GAP,) * len(choice.lists)] if choice.lists else []
            piece = Piece(index, "", gaps if choice.has_logprobs else None, choice.finish_reason)
            frames.append(self._choice(piece, self._whole_text(_GAP)))
        frame = f'{{{self._head},"object":"{self.OBJECT}","choices":[{",".join(frames)}],"usage":{usage.json()}}}'
        fillings = [part for choice in choices for part in (choice.text, *choice.lists)]
        pairs = zip(frame.encode().split(_GAP.encode()), [*fillings, bytearray()], strict=True)
        return itertools.chain.from_iterable(pairs)

    def chunk(self, piece: Piece | None, usage: str | None) -> str:
        """`usage` is JSON, or None to leave the field out."""
        return self._chunk(self._choice(piece, self._chunk_text(_escaped(piece.text))) if piece else "", usage)

    def opening_chunks(self, choices: int, usage: str | None) -> list[str]:
        return []

    def _chunk(self, choice: str, usage: str | None) -> str:
        tail = f',"usage":{usage}' if usage else ""
        return f'{{{self._head},"object":"{self.CHUNK_OBJECT}","choices":[{choice}]{tail}}}'

    def _choice(self, piece: Piece, text: str) -> str:
        logprobs = "null" if piece.logprobs is None else self._logprobs(piece.logprobs)
        finish = f'"{piece.finish_reason}"' if piece.finish_reason else "null"
        return f'{{"index":{piece.index},{text},"logprobs":{logprobs},"finish_reason":{finish}}}'

    @abc.abstractmethod
    def entry(self, token: int, logprob: float | None, top: Sequence[_core.TokenLogprob], offset: int) -> Entry:
        """The first token of an echoed prompt has no logprob."""

    @abc.abstractmethod
    def _logprobs(self, entries: Sequence[Entry]) -> str: ...

    @abc.abstractmethod
    def _whole_text(self, escaped: str) -> str: ...

    @abc.abstractmethod
    def _chunk_text(self, escaped: str) -> str: ...


class CompletionFormat(Format):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"
    _COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def entry(self, token: int, logprob: float | None, top: Sequence[_core.TokenLogprob], offset: int) -> Entry:
        name = self._name(token)
        if logprob is None:
            return name, "null", "null", str(offset)
        likeliest: dict[str, float] = {}
        for other in top:  # Of two tokens with one spelling, the likelier stays.
            likeliest.setdefault(self._name(other.token), other.logprob)
        likeliest.setdefault(name, logprob)
        written = ",".join([f"{key}:{_number(value)}" for key, value in likeliest.items()])
        return name, _number(logprob), f"{{{written}}}", str(offset)

    def _name(self, token: int) -> str:
        data = self._token_names[token]
        try:
            return json.dumps(data.decode())
        except UnicodeDecodeError:
            return json.dumps("bytes:" + "".join(f"\\x{byte:02x}" for byte in data))

    def _logprobs(self, entries: Sequence[Entry]) -> str:
        columns = (f'"{name}":[{",".join([entry[i] for entry in entries])}]' for i, name in enumerate(self._COLUMNS))
        return f"{{{','.join(columns)}}}"

    def _whole_text(self, escaped: str) -> str:
        return f'"text":"{escaped}"'

    def _chunk_text(self, escaped: str) -> str:
        return self._whole_text(escaped)


class ChatFormat(Format):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def opening_chunks(self, choices: int, usage: str | None) -> list[str]:
        """OpenAI's client can assemble a stream only if the choices first appear in order, and empty."""
        delta = '"delta":{"role":"assistant","content":""}'
        return [self._chunk(self._choice(Piece(i, "", None, None), delta), usage) for i in range(choices)]

    def entry(self, token: int, logprob: float | None, top: Sequence[_core.TokenLogprob], offset: int) -> Entry:
        assert logprob is not None  # A chat has no echo.
        others = ",".join([f"{{{self._fields(other.token, other.logprob)}}}" for other in top])
        return (f'{{{self._fields(token, logprob)},"top_logprobs":[{others}]}}',)

    def _fields(self, token: int, logprob: float) -> str:
        data = self._token_names[token]
        name = json.dumps(data.decode(errors="backslashreplace"))
        return f'"token":{name},"logprob":{_number(logprob)},"bytes":{list(data)}'

    def _logprobs(self, entries: Sequence[Entry]) -> str:
        return f'{{"content":[{",".join([entry[0] for entry in entries])}],"refusal":null}}'

    def _whole_text(self, escaped: str) -> str:
        return f'"message":{{"role":"assistant","content":"{escaped}","refusal":null}}'

    def _chunk_text(self, escaped: str) -> str:
        return f'"delta":{{"content":"{escaped}"}}'
