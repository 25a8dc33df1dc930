"""The engine's progress, on the event loop. One descriptor wakes the loop for all requests; none has a thread."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Iterator

from shardwise import _core

_RUNNING = _core.Finish.RUNNING
HELPING = 64  # Tokens. With 20 logprobs each, writing them takes about 3 ms.
_SUBMITTED_IDS = 2**18  # At a time, since the engine copies and checks them on the caller's thread.

# While a client is this many news behind, one news covers several steps. One for each token takes 100 times its text.
_BACKLOG = 1024
_STEPS_IN_BACKLOG = 32

News = tuple[int, list[int], _core.Progress]  # The request's place in its job, its new tokens, and the rest.


class Job:
    """Requests that were submitted together."""

    def __init__(self) -> None:
        self._running: dict[int, _core.Ticket] = {}
        self._skipped = 0
        self._news: collections.deque[News] = collections.deque()
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def add(self, first: int, tickets: list[_core.Ticket]) -> None:
        self._running.update(enumerate(tickets, first))

    @property
    def over(self) -> bool:
        return not (self._running or self._news or self._error)

    async def news(self) -> list[News]:
        """Waits for progress. Raises a request's error after the progress that came before it.

        A backlog comes in helpings, and other jobs have their turns between them.
        """
        if self._news:
            await asyncio.sleep(0)
        elif self._skipped:
            self.collect()
        while not self._news:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        news, tokens = [], 0
        while self._news and tokens < HELPING:
            news.append(self._news.popleft())
            tokens += len(news[-1][1])
        return news

    def collect(self) -> None:
        if len(self._news) >= _BACKLOG and self._skipped < _STEPS_IN_BACKLOG:
            self._skipped += 1
            return
        self._skipped = 0
        try:
            for index, ticket in list(self._running.items()):
                progress = ticket.take()
                tokens, ended = progress.tokens, progress.finish is not _RUNNING
                if tokens or ended:
                    self._news.append((index, tokens, progress))
                if ended:
                    del self._running[index]
        except Exception as error:  # It belongs to the task that waits, and must not keep other jobs from their news.
            self._error = error
            self.cancel()
        if self._news or self._error:
            self._changed.set()

    def cancel(self) -> None:
        for ticket in self._running.values():
            ticket.cancel()
        self._running.clear()


class Relay:
    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._notifier = _core.Notifier()
        self._jobs: dict[Job, None] = {}  # A set, in order of arrival.

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._notifier.fileno(), self._collect)
        try:
            yield
        finally:
            loop.remove_reader(self._notifier.fileno())

    @contextlib.asynccontextmanager
    async def submit(self, requests: list[_core.RequestSpec], longest_prompt: int) -> AsyncIterator[Job]:
        """Leaving the block cancels what still runs."""
        for request in requests:
            request.notifier = self._notifier
        job, count = Job(), max(1, _SUBMITTED_IDS // longest_prompt)
        self._jobs[job] = None
        try:
            for first in range(0, len(requests), count):
                if first:
                    await asyncio.sleep(0)
                job.add(first, self._engine.submit(requests[first : first + count]))
            yield job
        finally:
            del self._jobs[job]
            job.cancel()

    def _collect(self) -> None:
        self._notifier.clear()  # First, so that news which comes meanwhile notifies again.
        for job in self._jobs:
            job.collect()
