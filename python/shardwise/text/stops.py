"""Stop strings in a text that is still growing."""

from collections.abc import Sequence


def stop_free_length(stops: Sequence[bytes], data: bytes, *, last: bool) -> int:
    """How much of `data` is before a stop string or, unless it is the last, before what may be the start of one."""
    starts = (data.find(stop) if last else _start_of_unfinished(stop, data) for stop in stops)
    return min((start for start in starts if start >= 0), default=len(data))


def _start_of_unfinished(stop: bytes, data: bytes) -> int:
    start = data.find(stop[0], max(0, len(data) - len(stop)))
    while start >= 0 and not stop.startswith(data[start:]):
        start = data.find(stop[0], start + 1)
    return start
