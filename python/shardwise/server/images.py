"""Images in a request: their place in a message's content, and where the server may get them."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from shardwise.errors import InputError
from shardwise.server import limits
from shardwise.server.errors import quoted
from shardwise.server.fetching import fetch
from shardwise.server.limits import Limits
from shardwise.text.media import Source
from shardwise.vision.pictures import from_base64


@dataclass(frozen=True)
class Image:
    source: bytes | str  # A file's bytes, or else the URL that the client gave.

    @classmethod
    def at(cls, url: Any) -> "Image":
        """For a validator, so that a large body's base64 is decoded in the parser's process."""
        if not isinstance(url, str):
            raise ValueError("give a data URL such as data:image/png;base64,...")
        if not url.startswith("data:") and len(url) > limits.MAX_URL_LENGTH:
            raise ValueError("give a data URL, which has data:image/png;base64, or the like before the base64")
        return cls(from_base64(url) if url.startswith("data:") else url)


Content = str | tuple[str | Image, ...]  # A tuple only if it has an image.


def joined(parts: Iterable[str | Image]) -> Content:
    """Neighbouring texts become one, with newlines between them."""
    content: list[str | Image] = []
    for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        content += ["\n".join(map(str, run))] if is_text else run
    has_image = any(isinstance(part, Image) for part in content)
    return tuple(filter(None, content)) if has_image else "".join(map(str, content))


def images_in(content: Content) -> list[Image]:
    return [] if isinstance(content, str) else [part for part in content if isinstance(part, Image)]


class Sources:
    """Gets one request's images. All that it fetches shares one limit of bytes, and one of time."""

    def __init__(self, allowed: Limits) -> None:
        self._allowed = allowed
        self._bytes_left = allowed.body_bytes
        self._deadline = time.monotonic() + allowed.fetch_seconds
        self._count = 0

    def for_template(self, content: Content) -> str | list[dict[str, Any]]:
        if isinstance(content, str):
            return content
        return [{"type": "text", "text": part} if isinstance(part, str) else self._part(part) for part in content]

    def _part(self, image: Image) -> dict[str, Any]:
        self._count += 1
        name = f"image {self._count}"
        value = self._find(name, image.source) if isinstance(image.source, str) else image.source
        return {"type": "image", "image": Source(name, value)}

    def _find(self, name: str, url: str) -> bytes | Path:
        if url.lower().startswith(("http://", "https://")):
            content = fetch(name, url, self._allowed.image_hosts, self._bytes_left, self._deadline)
            self._bytes_left -= len(content)
            return content
        if not self._allowed.reads_image_files:
            raise InputError(f"{name} is at {quoted(url)}, and the server reads no files; send it as a data URL")
        return Path(unquote(urlsplit(url).path) if url.startswith("file:///") else url)
