"""A batch's answers, a line each, in the order in which they end.

A line's `id` names the input, the model and the input's line. So the file itself tells what is left to do, even where
lines lack a custom_id, and there is no second file that a kill could leave at odds with it.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import stat
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

from shardwise.batch.input_file import InputFile
from shardwise.errors import ConfigError, SaveError

_HEAD = re.compile(rb'(?:\xef\xbb\xbf)?\{ *"id" *: *"batch_req_([0-9a-f]{16})_([0-9a-f]{8})_(\d{1,18})"')
_HEAD_BYTES = 128  # All that is read of a line before it is known to be ours.
_SYNC_SECONDS = 5.0  # Between the writes that are forced to the disk, against a loss of power.


@dataclass(frozen=True)
class Response:
    status: int
    body: Any


class OutputFile:
    def __init__(self, path: Path, stream: IO[bytes], source: InputFile, model_name: str) -> None:
        """Reads what earlier runs wrote. The file is changed only if all of that is this job's."""
        self.path = path
        self.answered = 0
        self.errors = 0
        self.first_error: str | None = None
        self._descriptor = stream.fileno()
        self._source = source
        self._input_tag = source.digest[:16]
        self._model_tag = hashlib.sha256(model_name.encode(errors="surrogatepass")).hexdigest()[:8]
        self._has = bytearray(source.last_number + 1)
        self._synced = time.monotonic()
        self._size = self._read(stream)
        if self._size < os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, self._size)

    def has(self, number: int) -> bool:
        return bool(self._has[number])

    def add(self, number: int, custom_id: str | None, response: Response | None, error: tuple[str, str] | None) -> None:
        """`error` is a code and a message."""
        name = f"{self._input_tag}_{self._model_tag}_{number}"
        record: dict[str, Any] = {"id": f"batch_req_{name}", "custom_id": custom_id, "response": None, "error": None}
        if response:
            record["response"] = {"status_code": response.status, "request_id": f"req_{name}", "body": response.body}
        if error:
            record["error"] = {"code": error[0], "message": f"line {number}: {error[1]}", "line": number}
        # ASCII, since readers differ in the characters that end a line, and in the encoding that they assume.
        self._append(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        self._count(number, record["error"])

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._descriptor)
        self._synced = time.monotonic()

    def _append(self, data: bytes) -> None:
        with self._writing():
            written = 0
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        self._size += len(data)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):  # Else the next run cuts the half line off.
                os.ftruncate(self._descriptor, self._size)
            raise SaveError(
                f"cannot write to {self.path} ({error.strerror}); make room, and run the same command to resume"
            ) from None

    def _count(self, number: int, error: Any) -> None:
        self._has[number] = True
        self.answered += 1
        if error is not None:
            self.errors += 1
            self.first_error = self.first_error or str(error["message"])

    def _read(self, stream: IO[bytes]) -> int:
        """Returns the bytes of the whole lines."""
        size, opening = 0, f'{{"id":"batch_req_{self._input_tag}_{self._model_tag}_'.encode()
        for place, line in enumerate(iter(lambda: stream.readline(_HEAD_BYTES), b""), 1):
            is_ours = opening.startswith(line[: len(opening)])
            if not line.endswith(b"\n") and (is_ours or _HEAD.match(line)):
                line += stream.readline()
            if is_ours and not line.endswith(b"\n"):  # A kill tore it.
                break
            if line not in (b"\n", b"\r\n"):
                self._take(place, line)
            size += len(line)
        return size

    def _take(self, place: int, line: bytes) -> None:
        if not (head := _HEAD.match(line)):
            self._refuse(f"its line {place} was not written by shardwise batch")
        if head[1].decode() != self._input_tag:
            self._refuse(f"it answers another input, or {self._source.path} before an edit")
        if head[2].decode() != self._model_tag:
            self._refuse("it was written for another model or --name")
        number = int(head[3])
        if not 0 < number < len(self._has) or self._has[number]:
            self._refuse(f"its line {place} repeats an answer or has no request", "delete that line")
        try:
            if not line.endswith(b"\n"):
                raise ValueError
            self._count(number, json.loads(line)["error"])
        except (ValueError, LookupError, TypeError):
            self._refuse(f"its line {place} is damaged", "delete that line")

    def _refuse(self, reason: str, remedy: str = "remove it to start again") -> NoReturn:
        raise ConfigError(f"cannot resume {self.path}: {reason}. It is left as it was; {remedy}, or use another output")


def _lock(path: Path, descriptor: int) -> None:
    """The kernel drops the lock with the process, however that ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"another run is writing to {path}; wait for it, or use another output") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        warnings.warn(f"the file system cannot lock {path}; start no second run on it", stacklevel=1)


@contextlib.contextmanager
def open_output(path: Path, source: InputFile, model_name: str) -> Iterator[OutputFile]:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        if os.path.samestat(status, source.status):
            raise ConfigError(f"{path} is the input too; give another file for the output")
        if not stat.S_ISREG(status.st_mode):
            raise ConfigError(f"{path} is not a regular file, which resuming needs; give one for the output")
    with path.open("a+b") as stream:
        _lock(path, stream.fileno())
        stream.seek(0)
        output = OutputFile(path, stream, source, model_name)
        yield output
        output.sync()
