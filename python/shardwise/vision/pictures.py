"""An image as a caller gave it: known by its content, and checked before it is decoded."""

import base64
import contextlib
import hashlib
import io
import os
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from shardwise._util import arguments, extras
from shardwise.checkpoints.files import is_file
from shardwise.errors import InputError

MAX_IMAGES = 100  # In one chat.
MAX_PIXELS = 2**26
MAX_CHAT_PIXELS = 2**30
MAX_FILE_BYTES = 2**28
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow's other readers are less hardened, and one starts a program.
_SMALLER = f"scale it down to at most {MAX_PIXELS} pixels"


def from_base64(text: str) -> bytes:
    """Of base64, or of a data URL that holds it. Raises ValueError."""
    if text.startswith("data:"):
        head, _, text = text.partition(",")
        if not head.endswith(";base64"):
            raise ValueError("give a data URL such as data:image/png;base64,...")
    try:
        # It takes both alphabets. Some clients leave the padding out.
        return base64.urlsafe_b64decode(unquote(text) + "==")
    except ValueError:
        raise ValueError("give the image's file in base64") from None


def _file_bytes(name: str, source: str | os.PathLike[str]) -> bytes:
    if isinstance(source, str) and source.startswith("data:"):
        try:
            return from_base64(source)
        except ValueError as error:
            raise InputError(f"{name} is no base64; {error}") from None
    shown = reprlib.repr(os.fspath(source))
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise InputError(f"{name} is the URL {shown}; download it, and give its bytes or its path")
    if not is_file(path := Path(source)):
        raise InputError(f"{name} is {shown}, which is no file; give a path, bytes, a data URL or a PIL image")
    try:
        if (size := path.stat().st_size) <= MAX_FILE_BYTES:
            return path.read_bytes()
    except OSError as error:
        raise InputError(f"{name} is {shown}, which cannot be read ({error.strerror}); give another file") from None
    raise InputError(f"{name} is a file of {size} bytes; give one of at most {MAX_FILE_BYTES}")


class Picture:
    """`name` says where it is in the chat. Of a file, only the header is decoded until `pixels` is called."""

    def __init__(self, name: str, source: Any) -> None:
        self.name, self.area = name, 0
        self._pillow = extras.require("PIL.Image", "Pillow", "torch", "an image")
        self._place = source if isinstance(source, str | os.PathLike) else None
        self._source = source = source if self._place is None else _file_bytes(name, self._place)
        if isinstance(source, bytes | bytearray):
            self._open().close()
            self.digest = hashlib.sha256(source).digest()
        elif isinstance(source, self._pillow.Image):
            self._check_size(source)
            with self._decoding():
                digest = hashlib.sha256(source.tobytes())
            digest.update(repr((source.mode, source.size, source.info.get("transparency"))).encode())
            digest.update(bytes(source.getpalette("RGBA") or ()))
            self.digest = b"pixels" + digest.digest()
        else:
            raise arguments.wrong_type(name, source, "a PIL image, a path, bytes or a data URL")

    def forget_file(self) -> None:
        """Until its pixels are needed, since a call may name more files than memory holds."""
        self._source = self._source if self._place is None else None

    def pixels(self) -> Any:
        """As in transformers, a file is turned upright and loses its alpha, and a PIL image stays as it is."""
        if isinstance(self._source, self._pillow.Image):
            return self._source
        image = self._open()
        with self._decoding():
            extras.require("PIL.ImageOps", "Pillow", "torch", "an image").exif_transpose(image, in_place=True)
            image.load()
            image.info.pop("transparency", None)
            if image.mode.startswith("I"):  # Grey in 16 bits, which Pillow would clip.
                image = self._pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image if image.mode == "RGB" else image.convert("RGB")

    def _open(self) -> Any:
        content = self._source
        if content is None and self._place is not None:
            content = _file_bytes(self.name, self._place)
            if hashlib.sha256(content).digest() != self.digest:
                raise InputError(f"{self.name} has changed during the call; call again")
        with self._decoding():
            image = self._pillow.open(io.BytesIO(content), formats=_FORMATS)
        self._check_size(image)
        return image

    def _check_size(self, image: Any) -> None:
        self.area = image.width * image.height
        if not 0 < self.area <= MAX_PIXELS:
            advice = _SMALLER if self.area else "give one that is not empty"
            raise InputError(f"{self.name} is an image of {image.width} x {image.height} pixels; {advice}")

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (self._pillow.DecompressionBombError, self._pillow.DecompressionBombWarning):
            raise InputError(f"{self.name} is an image of too many pixels; {_SMALLER}") from None
        except self._pillow.UnidentifiedImageError:
            raise InputError(
                f"{self.name} is no image that shardwise reads; give JPEG, PNG, WebP, GIF or BMP"
            ) from None
        except MemoryError:
            raise
        except Exception as error:  # Each of Pillow's readers has its own.
            raise InputError(f"{self.name} is a damaged image ({error}); give a whole file") from None


def require_few_pixels(pictures: Sequence[Picture]) -> None:
    if (total := sum({picture.digest: picture.area for picture in pictures}.values())) > MAX_CHAT_PIXELS:
        raise InputError(
            f"messages holds images of {total} pixels; scale them down to at most {MAX_CHAT_PIXELS} in all"
        )
