"""The engine's progress as completions, one at a time or as a stream."""

from collections.abc import Iterator
from typing import Literal

from shardwise import _core
from shardwise.generation import Settings
from shardwise.results import Completion
from shardwise.text import TextStream
from shardwise.tools import Content, Reasoning, ReplyParser

Speller = TextStream | ReplyParser | None  # What makes text of a request's tokens, if the model has a tokenizer.

_REASONS: dict[_core.Finish, Literal["stop", "length"]] = {
    _core.Finish.STOP: "stop",
    _core.Finish.LENGTH: "length",
}


def top_logprobs(progress: _core.Progress) -> list[dict[int, float]]:
    return [{entry.token: entry.logprob for entry in step} for step in progress.top_logprobs]


def _spelled(speller: Speller, tokens: list[int], *, last: bool) -> tuple[str | None, str | None]:
    """The text and the reasoning."""
    if not isinstance(speller, ReplyParser):
        return speller.push(tokens, last=last) if speller else None, None
    deltas = speller.push(tokens, last=last)
    content = "".join(delta.text for delta in deltas if isinstance(delta, Content))
    return content, "".join(delta.text for delta in deltas if isinstance(delta, Reasoning))


def completion(progress: _core.Progress, speller: Speller, settings: Settings) -> Completion:
    tokens = progress.tokens
    text, reasoning = _spelled(speller, tokens, last=progress.finish != _core.Finish.RUNNING)
    return Completion(
        text=text,
        token_ids=tokens,
        logprobs=progress.logprobs if settings.logprobs else None,
        top_logprobs=top_logprobs(progress) if settings.top_logprobs else None,
        finish_reason=_REASONS.get(progress.finish),
        drafted_tokens=progress.drafted_tokens,
        accepted_tokens=progress.accepted_tokens,
        reasoning=reasoning,
    )


class Stream(Iterator[Completion]):
    """Yields a request's newest tokens. Closing it, dropping it or interrupting it cancels the request.

    A generator would not do, since closing one that has not started runs none of its code.
    """

    def __init__(self, engine: _core.Engine, ticket: _core.Ticket, speller: Speller, settings: Settings) -> None:
        self._engine: _core.Engine | None = engine  # Kept alive until the stream closes.
        self._ticket = ticket
        self._speller = speller
        self._settings = settings

    def __next__(self) -> Completion:
        if self._engine is None:
            raise StopIteration
        try:
            progress = self._ticket.next()
        except BaseException:
            self.close()
            raise
        if progress.finish != _core.Finish.RUNNING:
            self.close()
        if not progress.tokens:  # Another thread closed the stream.
            raise StopIteration
        return completion(progress, self._speller, self._settings)

    def close(self) -> None:
        self._ticket.cancel()
        self._engine = None
