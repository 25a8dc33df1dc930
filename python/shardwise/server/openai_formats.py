"""The JSON of completions and chat completions.

It is written as text, since all but a few bytes of a chunk are the same for a whole stream.
"""

import abc
import collections
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardwise import _core
from shardwise.server.errors import ApiError, openai_error
from shardwise.server.formats import Entry, Format, Piece, Usage, escaped, event, logprob_json, merged
from shardwise.server.schema import OpenAiBody
from shardwise.server.served import ServedModel
from shardwise.tools import ToolCall

_GAP = "\0"  # Marks where a long part goes. JSON never holds this character bare.


def _call_fields(call: ToolCall) -> str:
    function = f'{{"name":{json.dumps(call.name)},"arguments":{json.dumps(call.arguments)}}}'
    return f'"id":{json.dumps(call.id)},"type":"function","function":{function}'


def _usage_json(usage: Usage) -> str:
    counts = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
    details = {
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    return json.dumps({**counts, "total_tokens": sum(counts.values()), **details}, separators=(",", ":"))


@dataclass
class _WrittenChoice:
    """The pieces of a choice so far. They take no more memory than in the reply."""

    text: bytearray = field(default_factory=bytearray)
    reasoning: bytearray = field(default_factory=bytearray)
    calls: bytearray = field(default_factory=bytearray)
    lists: list[bytearray] = field(default_factory=list)  # One for each fragment of an entry.
    has_logprobs: bool = False
    finish_reason: str | None = None

    def add(self, piece: Piece) -> None:
        if piece.call:
            self.calls += f"{',' * bool(self.calls)}{{{_call_fields(piece.call)}}}".encode()
        elif piece.reasoning:
            self.reasoning += escaped(piece.reasoning).encode()
        else:
            self.text += escaped(piece.text).encode()
        self.has_logprobs, self.finish_reason = piece.logprobs is not None, piece.finish_reason
        if not piece.logprobs:
            return
        fragments = [fragment.encode() for fragment in merged(piece.logprobs)]
        if not self.lists:
            self.lists = [bytearray(fragment) for fragment in fragments]
            return
        for written, fragment in zip(self.lists, fragments, strict=True):
            written.extend(b"," + fragment)


class _OpenAiFormat(Format):
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, model: ServedModel, body: OpenAiBody) -> None:
        super().__init__(model)
        self._head = f'"id":"{self.id}","created":{self.created},"model":{json.dumps(model.name)}'
        self._n = body.n
        self._no_usage_yet = ',"usage":null' if body.stream_options.include_usage else ""
        self._choices: dict[int, _WrittenChoice] = collections.defaultdict(_WrittenChoice)

    def opening(self, usage: Usage) -> str:
        return ""

    def events(self, piece: Piece) -> str:
        return self._chunk(self._choice(piece, self._delta(piece)), self._no_usage_yet)

    def closing(self, usage: Usage) -> str:
        counts = self._chunk("", f',"usage":{_usage_json(usage)}') if self._no_usage_yet else ""
        return f"{counts}data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return event(openai_error(error))

    def keep(self, piece: Piece) -> None:
        self._choices[piece.index].add(piece)

    def whole(self, usage: Usage) -> Iterator[bytes | bytearray]:
        """Among the parts are the choices' own buffers."""
        frames, fillings = [], []
        for index, choice in sorted(self._choices.items()):
            gaps = [(_GAP,) * len(choice.lists)] if choice.lists else []
            piece = Piece(index, "", gaps if choice.has_logprobs else None, choice.finish_reason)
            fields, buffers = self._whole_fields(choice)
            frames.append(self._choice(piece, fields))
            fillings += buffers + choice.lists
        tail = f'"choices":[{",".join(frames)}],"usage":{_usage_json(usage)}'
        frame = f'{{{self._head},"object":"{self.OBJECT}",{tail}}}'
        pairs = zip(frame.encode().split(_GAP.encode()), [*fillings, bytearray()], strict=True)
        return itertools.chain.from_iterable(pairs)

    def _chunk(self, choice: str, usage: str) -> str:
        return f'data: {{{self._head},"object":"{self.CHUNK_OBJECT}","choices":[{choice}]{usage}}}\n\n'

    def _choice(self, piece: Piece, fields: str) -> str:
        logprobs = "null" if piece.logprobs is None else self._logprobs(piece.logprobs)
        finish = f'"{piece.finish_reason}"' if piece.finish_reason else "null"
        return f'{{"index":{piece.index},{fields},"logprobs":{logprobs},"finish_reason":{finish}}}'

    @abc.abstractmethod
    def _logprobs(self, entries: Sequence[Entry]) -> str: ...

    @abc.abstractmethod
    def _whole_fields(self, choice: _WrittenChoice) -> tuple[str, list[bytearray]]:
        """The fields with gaps, and what goes into the gaps."""

    @abc.abstractmethod
    def _delta(self, piece: Piece) -> str: ...


class CompletionFormat(_OpenAiFormat):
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
        written = ",".join([f"{key}:{logprob_json(value)}" for key, value in likeliest.items()])
        return name, logprob_json(logprob), f"{{{written}}}", str(offset)

    def _name(self, token: int) -> str:
        data = self._token_names[token]
        try:
            return json.dumps(data.decode())
        except UnicodeDecodeError:
            return json.dumps("bytes:" + "".join(f"\\x{byte:02x}" for byte in data))

    def _logprobs(self, entries: Sequence[Entry]) -> str:
        columns = (f'"{name}":[{",".join([entry[i] for entry in entries])}]' for i, name in enumerate(self._COLUMNS))
        return f"{{{','.join(columns)}}}"

    def _whole_fields(self, choice: _WrittenChoice) -> tuple[str, list[bytearray]]:
        return f'"text":"{_GAP}"', [choice.text]

    def _delta(self, piece: Piece) -> str:
        return f'"text":{json.dumps(piece.text)}'


class ChatFormat(_OpenAiFormat):
    """Reasoning has vLLM's field alone. OpenAI's Agents SDK would read it twice if `reasoning_content` held it too."""

    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def opening(self, usage: Usage) -> str:
        """OpenAI's client can assemble a stream only if the choices first appear in order, and empty."""
        delta = '"delta":{"role":"assistant","content":""}'
        return "".join(self._chunk(self._choice(Piece(i), delta), self._no_usage_yet) for i in range(self._n))

    def _logprobs(self, entries: Sequence[Entry]) -> str:
        return f'{{"content":[{",".join([entry[0] for entry in entries])}],"refusal":null}}'

    def _whole_fields(self, choice: _WrittenChoice) -> tuple[str, list[bytearray]]:
        only_calls = choice.calls and not choice.text
        fields, buffers = ("null", []) if only_calls else (f'"{_GAP}"', [choice.text])
        for more, buffer in ((f',"reasoning":"{_GAP}"', choice.reasoning), (f',"tool_calls":[{_GAP}]', choice.calls)):
            if buffer:
                fields += more
                buffers.append(buffer)
        return f'"message":{{"role":"assistant","content":{fields},"refusal":null}}', buffers

    def _delta(self, piece: Piece) -> str:
        if piece.call:
            return f'"delta":{{"tool_calls":[{{"index":{piece.call.index},{_call_fields(piece.call)}}}]}}'
        if piece.reasoning:  # A client that knows nothing of reasoning prints or joins each delta's content.
            return f'"delta":{{"reasoning":{json.dumps(piece.reasoning)},"content":""}}'
        return f'"delta":{{"content":{json.dumps(piece.text)}}}'
