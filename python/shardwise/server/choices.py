"""Carries an order out, and turns the engine's progress into the pieces of its choices."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from shardwise import _core
from shardwise.server.formats import Entry, Format, Piece, Usage, merged
from shardwise.server.orders import Order, Prompt
from shardwise.server.relay import HELPING, Relay
from shardwise.server.replies import Reply
from shardwise.server.served import ServedModel
from shardwise.server.transcript import Cursor, Transcript, continues_character

_REASONS = {_core.Finish.STOP: "stop", _core.Finish.LENGTH: "length"}
_ECHO_SLICE = 2**16  # Characters of an echoed prompt, or of its logprobs, in one piece.


@dataclass
class Tally:
    """What one request has come to so far. Times are those of `time.monotonic`."""

    arrived: float = field(default_factory=time.monotonic)
    id: str | None = None
    usage: Usage = field(default_factory=Usage)
    first_token: float | None = None
    longest_choice: int = 0


def _entries(form: Format, progress: _core.Progress, offsets: list[int]) -> Iterator[Entry]:
    """Each is written only when it is asked for."""
    tops = progress.top_logprobs or [[]] * len(offsets)
    return itertools.starmap(form.entry, zip(progress.tokens, progress.logprobs, tops, offsets, strict=True))


class _Choice:
    def __init__(self, model: ServedModel, order: Order, form: Format, index: int) -> None:
        self.tokens = 0
        self._index = index
        self._form = form
        self._model = model
        self._prompt = prompt = order.prompts[index // order.n]
        self._transcript = Transcript(order.stops)
        self._cursor = None if order.top_logprobs is None else Cursor(len(prompt.echo or ""))
        self._has_text = False
        if prompt.echo is not None:
            self._resume_character()

    def add(self, tokens: list[int], progress: _core.Progress) -> Piece:
        self.tokens += len(tokens)
        texts, reason = [self._model.token_texts[token] for token in tokens], _REASONS.get(progress.finish)
        if not self._has_text and any(texts):
            self._begin_text(tokens, texts)
        entries = None
        if self._cursor:
            entries = list(_entries(self._form, progress, [self._cursor.advance(text) for text in texts]))
        return Piece(self._index, self._transcript.push(b"".join(texts), last=reason is not None), entries, reason)

    def _begin_text(self, tokens: list[int], texts: list[bytes]) -> None:
        """A character that the prompt left broken is marked only in an echo, since it is no new text."""
        self._has_text = True
        first = next(place for place, text in enumerate(texts) if text)
        if self._prompt.opens_text:
            texts[first] = self._model.tokenizer.opening_bytes(tokens[first])
        elif self._prompt.echo is None and continues_character(texts[first]):
            self._resume_character()

    def _resume_character(self) -> None:
        self._transcript.resume(self._prompt.unfinished)
        if self._cursor:
            self._cursor.advance(self._prompt.unfinished)


def _opening(prompt: Prompt, index: int, scores: list[Entry] | None, reason: str | None) -> Iterator[Piece]:
    """What a choice holds before its first new token."""
    text = prompt.echo or ""
    count = max(1, -(-len(text) // _ECHO_SLICE), len(scores or []))
    for part in range(count):
        logprobs = None if scores is None else scores[part : part + 1]
        yield Piece(
            index, text[part * _ECHO_SLICE : (part + 1) * _ECHO_SLICE], logprobs, reason if part == count - 1 else None
        )


class _Scores:
    """The logprobs of an echoed prompt, in runs of about a slice."""

    def __init__(self, form: Format, prompt: Prompt) -> None:
        self.runs = [form.entry(prompt.ids[0], None, [], 0)] if prompt.offsets else []
        self._form = form
        self._offsets = prompt.offsets
        self._tokens = 1

    async def add(self, tokens: list[int], progress: _core.Progress) -> None:
        """One step scores hundreds of tokens, so other requests have turns while they are written."""
        entries = _entries(self._form, progress, self._offsets[self._tokens : self._tokens + len(tokens)])
        self._tokens += len(tokens)
        while helping := list(itertools.islice(entries, HELPING)):
            if sum(map(len, self.runs[-1])) < _ECHO_SLICE:
                helping.insert(0, self.runs.pop())
            self.runs.append(merged(helping))
            await asyncio.sleep(0)


class Producer:
    def __init__(self, model: ServedModel, relay: Relay, order: Order, form: Format, tally: Tally) -> None:
        self._model = model
        self._relay = relay
        self._order = order
        self._form = form
        self._tally = tally

    async def run(self, reply: Reply) -> None:
        order, tally = self._order, self._tally
        tally.id, tally.usage.prompt_tokens = self._form.id, sum(len(prompt.ids) for prompt in order.prompts)
        if order.prompts[0].echo is not None or not order.requests:
            await self._open(reply)
        if order.requests:
            await self._generate(reply)
        await reply.finish(tally.usage)

    async def _open(self, reply: Reply) -> None:
        order = self._order
        scores = None if order.top_logprobs is None else await self._score_echoes()
        reason = None if order.requests else "length"
        for index in range(order.choices):
            place = index // order.n
            for piece in _opening(order.prompts[place], index, scores[place].runs if scores else None, reason):
                await reply.add([piece])
                await asyncio.sleep(0)

    async def _score_echoes(self) -> list[_Scores]:
        prompts = self._order.prompts
        scores = [_Scores(self._form, prompt) for prompt in prompts]
        scored = [score for prompt, score in zip(prompts, scores, strict=True) if prompt.scoring]
        requests = [prompt.scoring for prompt in prompts if prompt.scoring]
        async with self._relay.submit(requests, self._order.longest_prompt) as job:
            while not job.over:
                for index, tokens, progress in await job.news():
                    await scored[index].add(tokens, progress)
        return scores

    async def _generate(self, reply: Reply) -> None:
        order, tally, usage = self._order, self._tally, self._tally.usage
        choices = [_Choice(self._model, order, self._form, index) for index in range(order.choices)]
        async with self._relay.submit(order.requests, order.longest_prompt) as job:
            while not job.over:
                pieces = []
                for index, tokens, progress in await job.news():
                    choice = choices[index]
                    if not choice.tokens:
                        tally.first_token = tally.first_token or time.monotonic()
                        usage.cached_tokens += progress.cached_tokens if index % order.n == 0 else 0
                    usage.completion_tokens += len(tokens)
                    pieces.append(choice.add(tokens, progress))
                await reply.add(pieces)
        tally.longest_choice = max(choice.tokens for choice in choices)
