"""Carries an order out, and turns the engine's progress into the pieces of its choices."""

import time
from dataclasses import dataclass, field

from shardwise import _core
from shardwise.server.formats import Entry, Format, Piece, Usage
from shardwise.server.orders import Order, Prompt
from shardwise.server.relay import Relay
from shardwise.server.replies import Reply
from shardwise.server.served import ServedModel
from shardwise.server.transcript import Cursor, Transcript

_REASONS = {_core.Finish.STOP: "stop", _core.Finish.LENGTH: "length"}


@dataclass
class Tally:
    """What one request has come to so far. Times are those of `time.monotonic`."""

    arrived: float = field(default_factory=time.monotonic)
    id: str | None = None
    usage: Usage = field(default_factory=Usage)
    first_token: float | None = None
    longest_choice: int = 0


def _entries(form: Format, progress: _core.Progress, offsets: list[int]) -> list[Entry]:
    tops = progress.top_logprobs or [[]] * len(offsets)
    return [form.entry(*token) for token in zip(progress.tokens, progress.logprobs, tops, offsets, strict=True)]


class _Choice:
    def __init__(self, model: ServedModel, order: Order, form: Format, index: int) -> None:
        self.tokens = 0
        self._index = index
        self._form = form
        self._texts = model.token_texts
        self._transcript = Transcript(order.stops)
        echo = order.prompts[index // order.n].echo or ""
        self._cursor = None if order.top_logprobs is None else Cursor(len(echo))

    def add(self, tokens: list[int], progress: _core.Progress) -> Piece:
        self.tokens += len(tokens)
        texts, reason = [self._texts[token] for token in tokens], _REASONS.get(progress.finish)
        entries = None
        if self._cursor:
            entries = _entries(self._form, progress, [self._cursor.advance(text) for text in texts])
        return Piece(self._index, self._transcript.push(b"".join(texts), last=reason is not None), entries, reason)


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
            await reply.add(await self._openings())
        if order.requests:
            await self._generate(reply)
        await reply.finish(tally.usage)

    async def _openings(self) -> list[Piece]:
        """What each choice holds before its first new token."""
        order = self._order
        scores = None if order.top_logprobs is None else await self._score_echoes(order.top_logprobs)
        reason = None if order.requests else "length"
        return [
            Piece(place * order.n + draw, prompt.echo or "", scores[place].copy() if scores else None, reason)
            for place, prompt in enumerate(order.prompts)
            for draw in range(order.n)
        ]

    async def _score_echoes(self, top_logprobs: int) -> list[list[Entry]]:
        def request(prompt: Prompt) -> _core.RequestSpec:
            spec = _core.RequestSpec()
            spec.prompt, spec.scored_positions = prompt.ids, list(range(len(prompt.ids) - 1))
            spec.logprobs, spec.top_logprobs = True, top_logprobs
            return spec

        prompts = self._order.prompts
        scores = [[self._form.entry(prompt.ids[0], None, [], 0)] if prompt.offsets else [] for prompt in prompts]
        scored = [(prompt, entries) for prompt, entries in zip(prompts, scores, strict=True) if len(prompt.offsets) > 1]
        with self._relay.submit([request(prompt) for prompt, _ in scored]) as job:
            while not job.over:
                for index, tokens, progress in await job.news():
                    prompt, entries = scored[index]
                    entries += _entries(self._form, progress, prompt.offsets[len(entries) : len(entries) + len(tokens)])
        return scores

    async def _generate(self, reply: Reply) -> None:
        order, tally, usage = self._order, self._tally, self._tally.usage
        choices = [_Choice(self._model, order, self._form, index) for index in range(order.choices)]
        with self._relay.submit(order.requests) as job:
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
