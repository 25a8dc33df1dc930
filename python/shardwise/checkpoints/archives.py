"""The records of the zip archives that torch.save writes."""

import contextlib
import contextvars
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from shardwise import _core

_CHUNK_BYTES = 1 << 20
_MAX_THREADS = 16
_share = contextvars.ContextVar("share", default=slice(None))


@dataclass(frozen=True)
class Record:
    name: str
    place: int  # In the file.
    size: int
    checksum: int  # PyTorch can be told to leave it zero.


def plain_records(path: Path) -> list[Record]:
    """Empty if they cannot be read where they lie."""
    records = []
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                return []
            file.seek(entry.header_offset + 26)  # The lengths of its name and its padding.
            place = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            if entry.filename.endswith("/byteorder") and os.pread(file.fileno(), 3, place) == b"big":
                return []
            records.append(Record(entry.filename, place, entry.file_size, entry.CRC))
    return records


@contextlib.contextmanager
def sharing_checks(process: int, processes: int) -> Iterator[None]:
    """For processes that read the same files and fail together. Each then checks only its share of the records."""
    token = _share.set(slice(process, None, processes))
    try:
        yield
    finally:
        _share.reset(token)


def check_records(path: Path, records: Sequence[Record]) -> None:
    """PyTorch writes these checksums, and never reads them."""
    with path.open("rb") as file, ThreadPoolExecutor(min(_core.host_cores(), _MAX_THREADS)) as pool:

        def check(record: Record) -> None:
            found, end = 0, record.place + record.size
            for place in range(record.place, min(end, path.stat().st_size), _CHUNK_BYTES):
                found = zlib.crc32(os.pread(file.fileno(), min(_CHUNK_BYTES, end - place), place), found)
            if found != record.checksum:
                raise ValueError(f"its record {record.name} does not match its checksum")

        largest_first = sorted((record for record in records if record.checksum), key=lambda record: -record.size)
        list(pool.map(check, largest_first[_share.get()]))
