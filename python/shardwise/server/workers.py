"""Where a body becomes work: beside the event loop, and large bodies apart from small ones."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from shardwise.server.access import Identity
from shardwise.server.parser_process import ParserProcess
from shardwise.server.routes import AfterImages, Prepared, Work
from shardwise.server.schema import SomeBody, parse

_LARGE_BODY = 2**16  # Bytes. Parsing fewer holds the GIL for a few milliseconds at most.
_IMAGE_READERS = 4
_COMPILERS = 8
_COMPILERS_A_CLIENT = 4


class Workers:
    """Large bodies have threads of their own, so that no number of them keeps short prompts from the tokenizer.

    So have grammars, since a short one can take a second to compile. No client gets all of those.
    Chats with images, which wait for downloads and for the vision tower, have their own too.
    """

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(4, thread_name_prefix="shardwise-prompts")
        self._large = ThreadPoolExecutor(2, thread_name_prefix="shardwise-large-prompts")
        self._images = ThreadPoolExecutor(_IMAGE_READERS, thread_name_prefix="shardwise-images")
        self._compilers = ThreadPoolExecutor(_COMPILERS, thread_name_prefix="shardwise-grammars")
        self._shares: weakref.WeakValueDictionary[Identity, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._parser = ParserProcess()

    async def prepare(self, kind: type[SomeBody], content: bytes, make_work: Callable[[SomeBody], Prepared]) -> Work:
        loop = asyncio.get_running_loop()
        if len(content) < _LARGE_BODY:
            work = await loop.run_in_executor(self._small, lambda: make_work(parse(kind, content)))
        else:
            work = await loop.run_in_executor(self._large, lambda: make_work(self._parser.parse(kind, content)))
        return await self._read_images(work) if isinstance(work, AfterImages) else work

    async def _read_images(self, work: AfterImages) -> Work:
        left = threading.Event()

        def check() -> None:
            if left.is_set():
                raise CancelledError

        try:
            return await asyncio.get_running_loop().run_in_executor(self._images, work.prepare, check)
        finally:
            left.set()

    async def compile(self, identity: Identity, job: Callable[[], None]) -> None:
        """A thread counts against its client until it is free again, even if the client has left."""
        loop, share = (
            asyncio.get_running_loop(),
            self._shares.setdefault(identity, asyncio.Semaphore(_COMPILERS_A_CLIENT)),
        )
        await share.acquire()
        running = self._compilers.submit(job)
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(share.release))
        await asyncio.wrap_future(running)

    def close(self) -> None:
        self._small.shutdown()
        self._large.shutdown()
        self._images.shutdown()
        self._compilers.shutdown()
        self._parser.close()
