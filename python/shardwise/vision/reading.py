"""One call's chats, as token ids and the tower's rows.

All images are measured first, so that whatever is refused has cost no run of the tower.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise import _core
from shardwise._util.shared_lock import SharedLock
from shardwise.errors import UnsupportedError
from shardwise.text import Tokenizer
from shardwise.text.media import first_image
from shardwise.vision.kinds import Inputs, Layout
from shardwise.vision.pictures import Picture

_KEPT_INPUT_BYTES = 2**28  # Beyond those, a call's images go through the image processor twice.


@dataclass(frozen=True)
class Measured:
    picture: Picture
    first: int  # The place of its layout in the prompt.
    layout: Layout
    nbytes: int  # Of the tower's rows.
    rows: Sequence[_core.Image]  # If they were in the cache, which the call's other images may then push them out of.
    inputs: Inputs | None


@dataclass(frozen=True)
class ImagePrompt:
    ids: list[int]
    images: Sequence[Measured] = ()


class Vision:
    """This one takes no images, and says why: `refusal` ends a sentence, and names the fix."""

    def __init__(self, refusal: str = "this model takes only text; leave it out") -> None:
        self.refusal = refusal
        self.lock = SharedLock()

    def read(self, reading: "Reading", tokenizer: Tokenizer, messages: Any, options: Mapping[str, Any]) -> ImagePrompt:
        """`options` are `encode_chat`'s."""
        raise UnsupportedError(f"{first_image(messages)}, and {self.refusal}")

    def check(self, request: _core.RequestSpec) -> None:
        """Raises if this request can have no images."""

    def see(self, reading: "Reading", image: Measured) -> Sequence[_core.Image]:
        """The rows for each run of its layout."""
        raise UnsupportedError(self.refusal)

    def update(self, source: Any, update_engine: Callable[[Any], None]) -> None:
        update_engine(source)

    def sleep(self, stop_engine: Callable[[], None]) -> None:
        stop_engine()

    def wake(self, wake_engine: Callable[[], None]) -> None:
        wake_engine()

    def close(self) -> None:
        pass

    def companions(self) -> dict[str, bytes]:
        """What a pre-sharded folder needs for images."""
        return {}


class Reading(contextlib.ExitStack):
    """From its first image to its end no update begins, so all of it sees one model.

    It shares results with calls of the same `scope`. `check` is called before each piece of work, and may raise.
    """

    def __init__(self, vision: Vision, scope: str = "", check: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.vision, self.scope, self.check = vision, scope, check
        self.room = _KEPT_INPUT_BYTES
        self._is_holding = False

    def chat(self, tokenizer: Tokenizer, messages: Any, **options: Any) -> ImagePrompt:
        if not first_image(messages):
            return ImagePrompt(tokenizer.encode_chat(messages, **options))
        if not self._is_holding:
            self.enter_context(self.vision.lock.shared())
            self._is_holding = True
        return self.vision.read(self, tokenizer, messages, options)

    def attach(self, requests: Sequence[_core.RequestSpec], images: Sequence[Measured]) -> None:
        """Runs the tower for the requests of one prompt."""
        for request in requests if images else ():
            self.vision.check(request)
        for image in images:
            for run, rows in zip(image.layout.runs, image.rows or self.vision.see(self, image), strict=True):
                for request in requests:
                    request.add_image(image.first + run.start, rows)
