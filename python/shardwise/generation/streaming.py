"""The engine's progress as completions, one at a time or as a stream."""

from collections.abc import Iterator
from typing import Literal

from shardwise import _core
from shardwise.generation import Settings
from shardwise.results import Completion
from shardwise.text import TextStream

_REASONS: dict[_core.Finish, Literal["stop", "length"]] = {
    _core.Finish.STOP: "stop",
    _core.Finish.LENGTH: "length",
}


def completion(progress: _core.Progress, text: TextStream | None, settings: Settings) -> Completion:
    tokens = progress.tokens
    top = [{entry.token: entry.logprob for entry in step} for step in progress.top_logprobs]
    return Completion(
        text=text.push(tokens, last=progress.finish != _core.Finish.RUNNING) if text else None,
        token_ids=tokens,
        logprobs=progress.logprobs if settings.logprobs else None,
        top_logprobs=top if settings.top_logprobs else None,
        finish_reason=_REASONS.get(progress.finish),
        drafted_tokens=progress.drafted_tokens,
        accepted_tokens=progress.accepted_tokens,
    )


class Stream(Iterator[Completion]):
    """Yields a request's newest tokens. Closing it, dropping it or interrupting it cancels the request.

    A generator would not do, since closing one that has not started runs none of its code.
    """

    def __init__(self, engine: _core.Engine, ticket: _core.Ticket, text: TextStream | None, settings: Settings) -> None:
        self._engine: _core.Engine | None = engine  # Kept alive until the stream closes.
        self._ticket = ticket
        self._text = text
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
        return completion(progress, self._text, self._settings)

    def close(self) -> None:
        self._ticket.cancel()
        self._engine = None
