"""The lines of a batch's input. It is read twice: to know it before the model loads, and to run it."""

import array
import codecs
import contextlib
import hashlib
import io
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from shardwise.errors import ConfigError


@dataclass(frozen=True)
class Line:
    number: int  # From 1, as in an editor: blank lines count.
    content: bytes  # Without a byte-order mark or its end.
    is_cut: bool  # It passes the limit, and `content` is only its start.


class InputFile:
    """Holds one line at a time, and 4 bytes for each of the others."""

    def __init__(self, path: Path, stream: IO[bytes], limit: int) -> None:
        self.path = path
        self.limit = limit
        self.status = os.fstat(stream.fileno())
        # Latin-1 keeps each byte as it is, so that bad bytes spoil only their own line. The wrapper finds any line end.
        self._text = io.TextIOWrapper(stream, encoding="latin-1")
        self._checksums = array.array("I")
        self.last_number = 0
        digest = hashlib.sha256()
        for line in self._read(digest):
            if not self._checksums and b"\0" in line.content[:64] and not line.content.startswith(b'{"'):
                raise ConfigError(
                    f"{path} holds NUL bytes, as UTF-16 and compressed files do; save it as UTF-8, a request a line"
                )
            self._checksums.append(zlib.crc32(line.content))
            self.last_number = line.number
        if not self._checksums:
            raise ConfigError(f"{path} is empty; write a request on each line")
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._checksums)

    def __iter__(self) -> Iterator[Line]:
        lines = self._read()
        for checksum in self._checksums:
            line = next(lines, None)
            if line is None or zlib.crc32(line.content) != checksum:
                break
            yield line
        else:
            if next(lines, None) is None:
                return
        raise ConfigError(f"{self.path} has changed while it ran; undo the change to resume, or use another output")

    def _read(self, digest: "hashlib._Hash | None" = None) -> Iterator[Line]:
        """`digest` does not depend on the limit, so that a job can be resumed with another."""
        self._text.seek(0)
        size = self.limit + len(codecs.BOM_UTF8) + 1
        for number, piece in enumerate(iter(lambda: self._text.readline(size), ""), 1):
            content = piece.encode("latin-1").removeprefix(codecs.BOM_UTF8).removesuffix(b"\n")
            is_cut = len(content) > self.limit
            is_blank = not (is_cut or content.strip())
            if digest and not is_blank:
                digest.update(b"\n%d:%s" % (number, content))
            while not piece.endswith("\n") and (piece := self._text.readline(size)):
                if digest:
                    digest.update(piece.encode("latin-1").removesuffix(b"\n"))
            if not is_blank:
                yield Line(number, content, is_cut)


@contextlib.contextmanager
def open_input(path: Path, limit: int) -> Iterator[InputFile]:
    """`limit` is on the bytes of a line. A pipe can be read only once, so it is copied to a temporary file."""
    with path.open("rb") as stream:
        if stream.seekable():
            yield InputFile(path, stream, limit)
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield InputFile(path, copy, limit)
