"""Progress bars. They draw on stderr only where someone watches it, and leave nothing there."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

Observer = Callable[[Sequence[str], int, int], None]  # Gets the tensors that are read next, the bytes done, and in all.

_QUIET_SECONDS = 2.0  # Work that ends sooner shows no bar.
_REDRAW_SECONDS = 0.2
_NOTEBOOKS = ("ipykernel", "marimo")  # The packages whose stderr is a notebook's cell.


@contextlib.contextmanager
def progress_bar(label: str, *, shown: bool = True) -> Iterator[Observer]:
    """For the bytes of loading and sharding, on a terminal."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda _, done, total: bar.update(task, completed=done, total=total)


def _is_watched() -> bool:
    if not sys.stderr or getattr(sys.stderr, "closed", False):
        return False
    return type(sys.stderr).__module__.startswith(_NOTEBOOKS) or sys.stderr.isatty()


@contextlib.contextmanager
def counting_bar(
    label: str, unit: str, done: Callable[[], int], total: int | None, *, shown: bool = True
) -> Iterator[None]:
    """On a terminal or in a notebook. A thread asks `done` for the count, so the caller is free to wait for its work.

    tqdm draws it, since rich needs widgets to draw in a notebook.
    """
    if not (shown and _is_watched()):
        yield
        return
    first, ended = done(), threading.Event()

    def draw() -> None:
        from tqdm import tqdm  # type: ignore[import-untyped]

        options = {"leave": False, "dynamic_ncols": True, "delay": _QUIET_SECONDS, "miniters": 0, "smoothing": 0}
        with tqdm(desc=label, unit=f" {unit}", initial=first, total=total, file=sys.stderr, **options) as bar:
            while not ended.wait(_REDRAW_SECONDS):
                bar.update(max(0, done() - bar.n))

    thread = threading.Thread(target=draw, name="shardwise-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
