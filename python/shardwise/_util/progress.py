"""The progress bar of loading and sharding."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

Observer = Callable[[Sequence[str], int, int], None]  # Gets the tensors that are read next, the bytes done, and in all.


@contextlib.contextmanager
def progress_bar(label: str, *, shown: bool = True) -> Iterator[Observer]:
    """Draws on stderr if that is a terminal, and leaves nothing there."""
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
