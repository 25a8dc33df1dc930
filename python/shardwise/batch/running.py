"""Sends a batch's requests along the server's own path, and records each answer as it comes."""

import asyncio
import contextlib
import json
import sys

from shardwise.batch.input_file import InputFile
from shardwise.batch.output_file import OutputFile, Response
from shardwise.batch.requests import Refusal, Request, read_requests
from shardwise.errors import DeviceError
from shardwise.server.app import POST_PATHS
from shardwise.server.limits import Limits
from shardwise.server.local import Post, local_server
from shardwise.server.served import ServedModel

_OPEN_BYTES = 2**26  # Of the bodies that run or wait. Their tokens are more than a KV cache holds.
_LINES_BETWEEN_TURNS = 64  # Reading them takes about a millisecond, after which answers and Ctrl-C have a turn.


class _Run:
    def __init__(self, model: ServedModel, post: Post, output: OutputFile, concurrency: int) -> None:
        self._model = model
        self._post = post
        self._output = output
        self._concurrency = concurrency
        self._open: dict[asyncio.Future[tuple[int, bytes]], Request] = {}
        self._open_bytes = 0
        self._failures = 0
        self._first_failure = ""
        self._ended: asyncio.Queue[asyncio.Future[tuple[int, bytes]]] = asyncio.Queue()

    async def answer_all(self, source: InputFile) -> None:
        """Only this task writes, so nothing is written after an error."""
        try:
            with contextlib.closing(read_requests(source, POST_PATHS)) as requests:
                for count, request in enumerate(requests, 1):
                    if not self._output.has(request.number):
                        self._start(request)
                    if count % _LINES_BETWEEN_TURNS == 0:
                        await asyncio.sleep(0)
                    while self._is_full() or not self._ended.empty():
                        await self._record_next()
            while self._open:
                await self._record_next()
        finally:
            for task in self._open:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)
        if self._failures:
            raise DeviceError(f"the engine failed on {self._failures} of the lines, first on {self._first_failure}")

    def _is_full(self) -> bool:
        return len(self._open) >= self._concurrency or self._open_bytes >= _OPEN_BYTES

    def _start(self, request: Request | Refusal) -> None:
        if isinstance(request, Refusal):
            self._output.add(request.number, request.custom_id, None, (request.code, request.message))
            return
        task = asyncio.ensure_future(self._post(request.url, request.body))
        task.add_done_callback(self._ended.put_nowait)
        self._open[task] = request
        self._open_bytes += len(request.body)

    async def _record_next(self) -> None:
        task = await self._ended.get()
        request = self._open.pop(task)
        self._open_bytes -= len(request.body)
        status, content = task.result()
        body, error = json.loads(content), None
        if status != 200:
            details = body["error"]  # OpenAI's and Anthropic's errors both have a type and a message there.
            error = details.get("code") or details["type"], details["message"]
        if error and status >= 500:  # The line is not at fault. It gets no answer, so the next run tries it again.
            self._model.engine.stats()  # Raises if the engine has failed, which ends the run.
            self._failures += 1
            self._first_failure = self._first_failure or f"line {request.number}: {error[1]}"
            return
        self._output.add(request.number, request.custom_id, Response(status, body), error)


def run(model: ServedModel, source: InputFile, output: OutputFile, *, concurrency: int, reply_bytes: int) -> None:
    """Answers the lines that `output` lacks, `concurrency` at a time."""
    # This run bounds the lines and their sizes, so the server's own bounds must never refuse one.
    limits = Limits(body_bytes=sys.maxsize, queue=sys.maxsize, reply_bytes=reply_bytes, reads_image_files=True)

    async def serve() -> None:
        async with local_server(model, limits) as post:
            await _Run(model, post, output, concurrency).answer_all(source)

    asyncio.run(serve())
