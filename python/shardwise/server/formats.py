"""A reply as every route produces it, and the interface by which a route writes it in its own JSON.

A token's logprobs are written when it arrives, so a large reply is never a tree of objects, and never encoded in one
long pause.
"""

import abc
import json
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise import _core
from shardwise.server.errors import ApiError
from shardwise.server.served import ServedModel
from shardwise.tools import ToolCall

Entry = tuple[str, ...]  # The logprobs of one token or of a run of them, as a fragment for each of the format's lists.


def merged(entries: Sequence[Entry]) -> Entry:
    return tuple(map(",".join, zip(*entries, strict=True)))


def escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


def logprob_json(logprob: float) -> str:
    return repr(max(logprob, -9999.0))  # OpenAI's stand-in for minus infinity, which JSON lacks.


def event(data: dict[str, Any], name: str | None = None) -> str:
    """A server-sent event."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


@dataclass(slots=True)
class Piece:
    """The next part of a choice. It has at most one of `text`, `reasoning` and `call`."""

    index: int
    text: str = ""
    logprobs: list[Entry] | None = None
    finish_reason: str | None = None  # In a choice's last piece: "stop", "length" or "tool_calls".
    reasoning: str = ""
    call: ToolCall | None = None
    stop: str | None = None  # The stop string that ended the choice.

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.logprobs or self.finish_reason or self.reasoning or self.call)

    @property
    def size(self) -> int:
        """The bytes that it adds to a whole reply."""
        logprobs = sum(len(fragment) + 1 for entry in self.logprobs for fragment in entry) if self.logprobs else 0
        return logprobs + len(escaped(self.call.arguments if self.call else self.text or self.reasoning))


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Of the prompt's.
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # Of the completion's.


class Format(abc.ABC):
    """Of one reply. A stream calls `opening`, `events` and `closing`; any other reply `keep` and `whole`."""

    ID_PREFIX: str

    def __init__(self, model: ServedModel) -> None:
        self.id = self.ID_PREFIX + secrets.token_hex(12)
        self.created = int(time.time())
        self._token_names = model.token_names

    @abc.abstractmethod
    def opening(self, usage: Usage) -> str:
        """The first events. The prompt's counts are known by then."""

    @abc.abstractmethod
    def events(self, piece: Piece) -> str: ...

    @abc.abstractmethod
    def closing(self, usage: Usage) -> str: ...

    @abc.abstractmethod
    def failure(self, error: ApiError) -> str:
        """The last event of a stream that breaks off."""

    @abc.abstractmethod
    def keep(self, piece: Piece) -> None: ...

    @abc.abstractmethod
    def whole(self, usage: Usage) -> Iterable[bytes | bytearray]:
        """The reply's JSON, in parts."""

    def entry(self, token: int, logprob: float | None, top: Sequence[_core.TokenLogprob], offset: int) -> Entry:
        """A token's logprobs, by default as in a chat. Only the first token of an echoed prompt has no logprob."""
        assert logprob is not None
        others = ",".join([f"{{{self._token_fields(other.token, other.logprob)}}}" for other in top])
        return (f'{{{self._token_fields(token, logprob)},"top_logprobs":[{others}]}}',)

    def _token_fields(self, token: int, logprob: float) -> str:
        data = self._token_names[token]
        name = json.dumps(data.decode(errors="backslashreplace"))
        return f'"token":{name},"logprob":{logprob_json(logprob)},"bytes":{list(data)}'
