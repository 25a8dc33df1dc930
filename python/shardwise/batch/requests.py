"""A line of the input as a request for the server, or as the reason why it is none."""

import contextlib
import hashlib
import json
import re
import sqlite3
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Any

from shardwise._util import text_files
from shardwise.batch.input_file import InputFile, Line
from shardwise.errors import InputError, SaveError
from shardwise.server.errors import quoted

_FIELDS = ("custom_id", "method", "url", "body")
_LEADING_ID = re.compile(rb'\s*\{\s*"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,1000}")\s*,')


@dataclass(frozen=True)
class Request:
    number: int
    custom_id: str
    url: str
    body: bytes


@dataclass(frozen=True)
class Refusal:
    number: int
    custom_id: str | None
    code: str
    message: str


class _LineError(Exception):
    """Its arguments are a code and a message."""


def _fields(line: Line, limit: int) -> dict[str, Any]:
    if line.is_cut:
        raise _LineError("line_too_long", f"it has more than {limit} bytes; shorten it, or raise --max-line-bytes")
    try:
        fields = json.loads(text_files.decode(line.content, "it", InputError))
    except InputError as error:
        raise _LineError("invalid_encoding", str(error)) from None
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep or long"
        raise _LineError("invalid_json", f"it is not JSON ({reason}); write each request on one line") from None
    if not isinstance(fields, dict):
        raise _LineError("invalid_json", f"it is {quoted(fields)}; write an object with {', '.join(_FIELDS)}")
    return fields


def _salvaged_id(line: Line) -> str | None:
    """The id of a line that cannot be parsed, if it comes first, as it usually does."""
    with contextlib.suppress(ValueError):
        if found := _LEADING_ID.match(line.content):
            return str(json.loads(found[1]))
    return None


def _require(fields: dict[str, Any], name: str, is_valid: bool, advice: str) -> None:
    if fields.get(name) is None:
        raise _LineError("missing_required_parameter", f"{name} is missing; {advice}")
    if not is_valid:
        raise _LineError(f"invalid_{name}", f"{name}={quoted(fields[name])} is not valid; {advice}")


def _url_and_body(fields: dict[str, Any], urls: Collection[str]) -> tuple[str, bytes]:
    for name in (name for name in fields if name not in _FIELDS):
        message = f"{quoted(name)} is not a field of a line, which has {', '.join(_FIELDS)}; move it into the body"
        raise _LineError("unknown_parameter", message)
    url, body = fields.get("url"), fields.get("body")
    if "method" in fields:
        _require(fields, "method", fields["method"] == "POST", 'use "POST"')
    _require(fields, "url", isinstance(url, str) and url in urls, f"use one of {', '.join(urls)}")
    _require(fields, "body", isinstance(body, dict), "give the request's fields as an object")
    if fields["body"].get("stream"):
        raise _LineError("unsupported_parameter", "body.stream is set, and a batch has whole replies; leave it out")
    # Half of a surrogate pair stays an escape, and NaN stays NaN, for the server to refuse as it would any client's.
    text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    return fields["url"], text.encode(errors="backslashreplace")


class _SeenIds:
    """On disk, so that memory does not grow with the input. SQLite unlinks its temporary file at once."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")

    def first_line(self, custom_id: str, number: int) -> int:
        key = hashlib.blake2b(custom_id.encode(errors="surrogatepass"), digest_size=16).digest()
        try:
            if self._database.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, number)).rowcount:
                return number
            return int(self._database.execute("SELECT line FROM seen WHERE id = ?", (key,)).fetchone()[0])
        except sqlite3.Error as error:
            raise SaveError(f"cannot keep the ids in a temporary file ({error}); make room, or set TMPDIR") from None

    def close(self) -> None:
        self._database.close()


def _read(line: Line, limit: int, urls: Collection[str], seen: _SeenIds) -> Request | Refusal:
    try:
        fields = _fields(line, limit)
    except _LineError as error:
        salvaged = _salvaged_id(line)
        is_own = salvaged and seen.first_line(salvaged, line.number) == line.number
        return Refusal(line.number, salvaged if is_own else None, *error.args)
    custom_id, own_id = fields.get("custom_id"), None
    try:
        _require(fields, "custom_id", isinstance(custom_id, str) and custom_id != "", "give a string of its own")
        if (first := seen.first_line(fields["custom_id"], line.number)) != line.number:
            # The error has no id, or it would replace the first line's answer for a reader who looks up ids.
            message = f"custom_id={quoted(custom_id)} is also that of line {first}; give each line its own"
            raise _LineError("duplicate_custom_id", message)
        own_id = fields["custom_id"]
        return Request(line.number, own_id, *_url_and_body(fields, urls))
    except _LineError as error:
        return Refusal(line.number, own_id, *error.args)


def read_requests(source: InputFile, urls: Collection[str]) -> Generator[Request | Refusal, None, None]:
    with contextlib.closing(_SeenIds()) as seen:
        for line in source:
            yield _read(line, source.limit, urls, seen)
