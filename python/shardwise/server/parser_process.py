"""Parses large bodies in another process. A thread would hold the GIL, and so every stream, for a whole body."""

import contextlib
import pickle
import subprocess
import sys
import threading
import traceback
from typing import cast

from shardwise.server.errors import ApiError
from shardwise.server.schema import SomeBody, parse

# The server's own import path, which `-m` would put behind the working directory.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class ParserProcess:
    """Starts at the first body, and again if it has died. It ends with its input, so it cannot outlive the server."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def parse(self, kind: type[SomeBody], content: bytes) -> SomeBody:
        """Only fields that passed their limits come back. Reading them from a pipe frees the GIL every 64 KiB."""
        with self._lock:
            process = self._running_process()
            assert process.stdin
            assert process.stdout
            try:
                pickle.dump((kind, content), process.stdin)
                process.stdin.flush()
                result = pickle.load(process.stdout)
            except Exception:
                self.close()
                raise
        if isinstance(result, ApiError):
            raise result
        return cast(SomeBody, result)

    def _running_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the server, which still finishes its requests.
            )
        return self._process

    def close(self) -> None:
        if self._process:
            process, self._process = self._process, None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def main() -> None:
    """An error's message may quote a prompt, so only its type and place reach the server's log."""
    sys.excepthook = lambda kind, _, trace: print(kind.__name__, *traceback.format_tb(trace), file=sys.stderr)
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    with contextlib.suppress(EOFError):
        while True:
            try:
                pickle.dump(parse(*pickle.load(source)), sink)
            except ApiError as error:
                pickle.dump(error, sink)
            sink.flush()
