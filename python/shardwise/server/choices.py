"""Carries an order out, and turns the engine's progress into the pieces of its choices."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from shardwise import _core
from shardwise.server.formats import Entry, Format, Piece, merged
from shardwise.server.orders import Order, Prompt
from shardwise.server.relay import HELPING
from shardwise.server.replies import EventStream, Reply, WholeReply
from shardwise.server.routes import Context, Exchange
from shardwise.server.served import ServedModel
from shardwise.server.transcript import Cursor, StopFinder, Transcript, continues_character
from shardwise.tools import Content, Delta, Reasoning

_REASONS = {_core.Finish.STOP: "stop", _core.Finish.LENGTH: "length"}
_ECHO_SLICE = 2**16  # Characters of an echoed prompt, or of its logprobs, in one piece.


def _entries(form: Format, progress: _core.Progress, offsets: list[int]) -> Iterator[Entry]:
    """Each is written only when it is asked for."""
    tops = progress.top_logprobs or [[]] * len(offsets)
    return itertools.starmap(form.entry, zip(progress.tokens, progress.logprobs, tops, offsets, strict=True))


def _piece(index: int, delta: Delta) -> Piece:
    if isinstance(delta, Content):
        return Piece(index, delta.text)
    return Piece(index, reasoning=delta.text) if isinstance(delta, Reasoning) else Piece(index, call=delta)


class _Choice:
    def __init__(self, model: ServedModel, order: Order, form: Format, index: int) -> None:
        self.tokens = 0
        self._index = index
        self._form = form
        self._model = model
        self._prompt = prompt = order.prompts[index // order.n]
        self._parser = order.parsers[index] if order.parsers else None
        self._transcript = Transcript(order.stops)
        self._stops = StopFinder(order.stops) if order.stops else None
        self._stop_tokens = order.stop_tokens
        self._cursor = None if order.top_logprobs is None else Cursor(len(prompt.echo or ""))
        self._has_text = False
        if prompt.echo is not None:
            self._resume_character()

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def add(self, tokens: list[int], progress: _core.Progress) -> list[Piece]:
        """The last piece has the tokens' logprobs."""
        self.tokens += len(tokens)
        texts, reason = [self._model.token_texts[token] for token in tokens], _REASONS.get(progress.finish)
        shown = tokens
        if reason and tokens and tokens[-1] in self._stop_tokens:
            texts[-1], shown = b"", tokens[:-1]
        if not self._has_text and any(texts):
            self._begin_text(tokens, texts)
        data, last = b"".join(texts), reason is not None
        if self._parser:
            pieces = [_piece(self._index, delta) for delta in self._parser.push(shown, last=last)]
        else:
            pieces = [Piece(self._index, self._transcript.push(data, last=last))]
        pieces = pieces or [Piece(self._index)]
        if self._cursor:
            pieces[-1].logprobs = list(_entries(self._form, progress, [self._cursor.advance(text) for text in texts]))
        if self._stops:
            self._stops.push(data)
        if reason:
            self._finish(pieces[-1], reason, tokens)
        return pieces

    def _finish(self, piece: Piece, reason: str, tokens: list[int]) -> None:
        piece.finish_reason = "tool_calls" if reason == "stop" and self._parser and self._parser.calls else reason
        if piece.finish_reason == "stop" and self._stops and tokens:
            piece.stop = self._stops.found(self._model.token_names[tokens[-1]])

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


@dataclass(frozen=True)
class Generation:
    """The work of a route that generates."""

    context: Context
    order: Order
    form: Format

    @property
    def places(self) -> int:
        return self.order.choices

    async def run(self, exchange: Exchange) -> None:
        if self.order.add_grammar:
            await exchange.compile(self.context.identity, self.order.add_grammar)
        reply: Reply = WholeReply(exchange, self.form, self.context.limits.reply_bytes)
        if self.order.stream:
            reply = EventStream(exchange, self.form)
        await _Producer(self.context.model, exchange, self.order, self.form).run(reply)


class _Producer:
    def __init__(self, model: ServedModel, exchange: Exchange, order: Order, form: Format) -> None:
        self._model = model
        self._relay = exchange.relay
        self._order = order
        self._form = form
        self._tally = exchange.tally

    async def run(self, reply: Reply) -> None:
        order, tally = self._order, self._tally
        tally.id, tally.usage.prompt_tokens = self._form.id, sum(len(prompt.ids) for prompt in order.prompts)
        if order.prompts[0].echo is not None or not order.requests:
            await self._open(reply)
        if order.requests:
            await self._generate(reply)
        await reply.finish()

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
                    pieces += choice.add(tokens, progress)
                await reply.add(pieces)
        usage.reasoning_tokens = sum(choice.reasoning_tokens for choice in choices)
        tally.longest_choice = max(choice.tokens for choice in choices)
