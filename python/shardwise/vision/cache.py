"""The tower's latest results."""

import collections
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from shardwise import _core
from shardwise.vision.kinds import Layout

_LEAST_BYTES = 2**30
_ID_BYTES = 8


@dataclass(frozen=True)
class Seen:
    layout: Layout
    images: Sequence[_core.Image] = ()  # One for each of the layout's runs, or none if its tokens were only counted.

    @property
    def nbytes(self) -> int:
        return _ID_BYTES * len(self.layout.ids) + sum(image.nbytes for image in self.images)


class Cache:
    """Drops the least recently used beyond `capacity` bytes. Any number of threads may use it at once."""

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity or max(_core.free_memory_of("cpu").free // 10, _LEAST_BYTES)
        self._entries: collections.OrderedDict[Hashable, Seen] = collections.OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Seen | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def rows(self, key: Hashable) -> Sequence[_core.Image]:
        return seen.images if (seen := self.get(key)) else ()

    def add(self, key: Hashable, seen: Seen) -> None:
        with self._lock:
            known = self._entries.get(key)
            if (known and known.images) or seen.nbytes > self._capacity:
                return
            self._bytes -= self._entries.pop(key).nbytes if known else 0
            self._entries[key] = seen
            self._bytes += seen.nbytes
            while self._bytes > self._capacity:
                self._bytes -= self._entries.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0
