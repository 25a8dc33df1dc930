"""One call's prompts, on their way through the engine.

Every prompt is read and checked before the first runs. All are then submitted in one call, so the engine's batch stays
full behind a long completion, and the processes of a launcher make the same calls whatever their timing. Only images
cut them into waves, of which two are under way at a time, so that the tower's rows are never all in memory.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shardwise import _core
from shardwise._util import arguments
from shardwise._util.progress import counting_bar
from shardwise.distributed.job import current_job
from shardwise.errors import ArgumentError, Error, OutOfMemoryError
from shardwise.generation import columns
from shardwise.generation.padding import Padding
from shardwise.generation.prompts import CHAT_ARGUMENTS, Given, Prompt, PromptReader
from shardwise.text import Tokenizer
from shardwise.vision import Reading

Result = TypeVar("Result")

_WAVE_BYTES = 2**31


@dataclass(frozen=True)
class Decoder:
    """The parts of a loaded model that generating and scoring need."""

    engine: _core.Engine
    spec: _core.ModelSpec
    tokenizer: Tokenizer | None
    defaults: Mapping[str, Any]
    reading: Reading | None = None  # Without it, images are refused.

    @property
    def reader(self) -> PromptReader:
        return PromptReader(self.tokenizer, self.spec.context, self.reading)


class Batch:
    def __init__(self, decoder: Decoder, given: Given, *, progress: bool) -> None:
        self.prompts: list[Prompt] = []
        self.requests: list[list[_core.RequestSpec]] = []  # Of each prompt.
        self._decoder = decoder
        self._given = given
        self._capacity = decoder.engine.stats().token_capacity if given.batched else None
        self._shows_progress = arguments.flag("progress", progress) and given.batched and _is_first_rank()

    def naming(self, index: int) -> contextlib.AbstractContextManager[None]:
        return columns.naming(index if self._given.batched else None)

    def read(
        self, padding: Padding, name: str, column: Any, read_entry: Callable[[Any], Mapping[str, Any] | None]
    ) -> None:
        """`read_entry` gets each prompt's entry of the column `name`, and may return arguments for its chat."""
        given, reader, prompts = self._given, self._decoder.reader, self.prompts
        rows = columns.rows(given.entries, {"attention_mask": given.masks, name: column})
        total = columns.length(given.entries)
        with counting_bar("Reading", "prompts", prompts.__len__, total, shown=self._shows_progress):
            for index, (entry, mask, other) in enumerate(rows):
                with self.naming(index):
                    own = read_entry(other) or {}
                    prompts.append(reader.read(entry, mask, {**given.chat_arguments, **own}, is_chat=given.are_chats))
                    _require_chat(own, prompts[-1:])
        _require_chat(given.chat_arguments, prompts)
        self._remove_padding(padding, reader)

    def _remove_padding(self, padding: Padding, reader: PromptReader) -> None:
        padded = {index: prompt for index, prompt in enumerate(self.prompts) if prompt.may_be_padded}
        is_even = len({len(prompt.ids) for prompt in padded.values()}) == 1
        first_row = next(iter(padded.values())).ids if is_even else None
        for index, prompt in padded.items():
            with self.naming(index):
                prompt.ids = prompt.ids[padding.kept(prompt.ids, first_row)]
                reader.fitting(prompt.ids)

    def check(self, request: _core.RequestSpec, tokens: int) -> None:
        """Raises what the engine would, while it can still be told which prompt is at fault and no work is lost."""
        request.validate(self._decoder.spec)
        if self._capacity is not None and tokens > self._capacity:
            raise OutOfMemoryError(
                f"the KV cache cannot hold a sequence of {tokens} tokens: it is capped at {self._capacity} tokens; "
                "raise kv_cache_bytes, use more ranks, or shorten the prompt"
            )

    def waves(self) -> Iterator[list[_core.Ticket]]:
        """Submits a wave whenever one is asked for."""
        waiting = collections.deque(zip(self.requests, (prompt.images for prompt in self.prompts), strict=True))
        count, self.prompts, self.requests = len(waiting), [], []  # The engine has its own copies.
        while waiting:
            requests: list[_core.RequestSpec] = []
            nbytes = 0
            while waiting and nbytes < _WAVE_BYTES:
                own, images = waiting.popleft()
                if images and self._decoder.reading:
                    with self.naming(count - len(waiting) - 1):
                        self._decoder.reading.attach(own, images)
                    nbytes += sum(image.nbytes for image in images)
                requests += own
            tickets, requests = self._decoder.engine.submit(requests) if requests else [], []
            yield tickets

    def run(self, label: str, result: Callable[[int, list[_core.Progress]], Result]) -> Result | list[Result]:
        """`result` gets each prompt's index, and the outcomes of its requests. Any error cancels what still runs."""
        counts, results = list(map(len, self.requests)), []
        tickets: collections.deque[_core.Ticket] = collections.deque()
        total, waves = sum(counts), self.waves()
        unsubmitted = last_wave = total

        def submit_ahead() -> None:
            nonlocal unsubmitted, last_wave
            while unsubmitted and len(tickets) <= last_wave:
                before = len(tickets)
                tickets.extend(next(waves))
                last_wave = len(tickets) - before
                unsubmitted -= last_wave

        def next_outcome() -> _core.Progress:
            outcome = tickets[0].result()
            tickets.popleft()  # Only now, so that it is cancelled with the rest if the wait is interrupted.
            return outcome

        def done() -> int:
            """Requests end out of order, so the engine's count is ahead, unless other calls wait in it too."""
            with contextlib.suppress(Error):
                stats = self._decoder.engine.stats()
                return total - unsubmitted - min(len(tickets), stats.running + stats.waiting)
            return 0

        try:
            with counting_bar(label, "sequences", done, total, shown=self._shows_progress):
                for index, count in enumerate(counts):
                    submit_ahead()
                    with self.naming(index):
                        results.append(result(index, [next_outcome() for _ in range(count)]))
        except Error as error:
            vars(error)["completed"] = results
            raise
        finally:
            for ticket in tickets:
                ticket.cancel()
        return results if self._given.batched else results[0]


def _is_first_rank() -> bool:
    job = current_job()
    return job is None or job.rank == 0


def _require_chat(chat_arguments: Mapping[str, Any], prompts: Sequence[Prompt]) -> None:
    is_given = any(value is not None for value in chat_arguments.values())
    if is_given and prompts and not any(prompt.is_chat for prompt in prompts):
        raise ArgumentError(f"{' and '.join(CHAT_ARGUMENTS)} apply to messages; omit them")
