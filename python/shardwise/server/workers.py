"""Where a body becomes an order: beside the event loop, and large bodies apart from small ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from shardwise.server.orders import Order
from shardwise.server.parser_process import ParserProcess
from shardwise.server.schema import SomeBody, parse

_LARGE_BODY = 2**16  # Bytes. Parsing fewer holds the GIL for a few milliseconds at most.


class Workers:
    """Large bodies have threads of their own, so that no number of them keeps short prompts from the tokenizer."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(4, thread_name_prefix="shardwise-prompts")
        self._large = ThreadPoolExecutor(2, thread_name_prefix="shardwise-large-prompts")
        self._parser = ParserProcess()

    async def prepare(self, kind: type[SomeBody], content: bytes, make_order: Callable[[SomeBody], Order]) -> Order:
        loop = asyncio.get_running_loop()
        if len(content) < _LARGE_BODY:
            return await loop.run_in_executor(self._small, lambda: make_order(parse(kind, content)))
        return await loop.run_in_executor(self._large, lambda: make_order(self._parser.parse(kind, content)))

    def close(self) -> None:
        self._small.shutdown()
        self._large.shutdown()
        self._parser.close()
