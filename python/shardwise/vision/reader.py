"""A loaded model's image processor and tower, with their results."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise import _core
from shardwise.errors import ConfigError, Error, InputError, StateError
from shardwise.families.family import Family
from shardwise.text import Tokenizer
from shardwise.text.media import ChatImages
from shardwise.training.sources import is_model, named_tensors
from shardwise.vision.cache import Cache, Seen
from shardwise.vision.kinds import Kind, Layout
from shardwise.vision.pictures import MAX_IMAGES, Picture, require_few_pixels
from shardwise.vision.reading import ImagePrompt, Measured, Reading, Vision
from shardwise.vision.tower import Processor, Tower, require_packages
from shardwise.vision.weights import TowerWeights

_SERVING_THREADS = 2  # PyTorch's, beside a GPU. With one a core, resizing a photo would hold up the streams.
MERGE_ADVICE = "merge it with PEFT's merge_and_unload, and load the result"


class ImageTooLongError(InputError):
    """An image takes the prompt beyond its limit."""


def _rereadable(source: Any) -> Any:
    is_pairs = isinstance(source, Iterable) and not isinstance(source, Mapping | str | bytes)
    return list(source) if is_pairs and not is_model(source) and not hasattr(source, "shape") else source


@dataclass(frozen=True, kw_only=True)
class Setting:
    kind: Kind
    family: Family
    vocabulary: int
    files: Mapping[str, bytes]  # The config and the image processor's.
    options: _core.EngineOptions  # The engine's, whose first device and type the tower shares.
    tower_adapters: Mapping[int, str]  # Those that requests may choose and that change the tower, by number.


class TowerVision(Vision):
    """Loads the image processor and the tower when they are first needed."""

    def __init__(self, setting: Setting, weights: TowerWeights) -> None:
        super().__init__(refusal="")
        self._setting, self._weights = setting, weights
        self._version = 0  # Of the weights.
        self._cache = Cache()
        self._absence = ""  # Why the tower must stay off the device.
        self._processor: Processor | None = None
        self._tower: Tower | None = None
        self._processor_lock, self._tower_lock = threading.Lock(), threading.Lock()

    def load(self) -> None:
        self._loaded_processor()
        with self._tower_lock:
            self._loaded_tower()

    def _loaded_processor(self) -> Processor:
        with self._processor_lock:
            if self._processor is None:
                if self._setting.options.led and self._setting.options.devices.on_gpu:
                    require_packages().set_num_threads(_SERVING_THREADS)
                self._processor = Processor(self._setting.kind, self._setting.files)
            return self._processor

    def _loaded_tower(self) -> Tower:
        if self._absence:
            raise StateError(self._absence)
        if self._tower is None:
            devices = self._setting.options.devices
            self._tower = Tower(self._setting.kind, self._weights, devices.names[0], devices.dtype.name)
        return self._tower

    def read(self, reading: Reading, tokenizer: Tokenizer, messages: Any, options: Mapping[str, Any]) -> ImagePrompt:
        if self.refusal:
            return super().read(reading, tokenizer, messages, options)
        kind = self._setting.kind
        found = ChatImages(kind.placeholder, kind.margin)
        text_ids = tokenizer.encode_chat(messages, **options, images=found)
        if len(found.sources) > MAX_IMAGES:
            raise InputError(f"messages holds {len(found.sources)} images; send at most {MAX_IMAGES}")
        pictures = [Picture(name, source) for name, source in found.sources]
        require_few_pixels(pictures)
        room = options["limit"] - (len(text_ids) - len(pictures))
        ids: list[int] = []
        images: list[Measured] = []
        for token in text_ids:
            if token != kind.placeholder:
                ids.append(token)
                continue
            images.append(image := self._measure(reading, pictures[len(images)], tokenizer, len(ids)))
            if (room := room - len(image.layout.ids)) < 0:
                raise ImageTooLongError(
                    f"{image.picture.name} takes {len(image.layout.ids)} tokens, and so the prompt more than "
                    f"{options['limit']}; shorten it, or send fewer or smaller images"
                )
            # A placeholder may lie beyond the vocabulary, since its embedding is never read.
            ids += [token if token < self._setting.vocabulary else 0 for token in image.layout.ids]
        return ImagePrompt(ids, images)

    def _measure(self, reading: Reading, picture: Picture, tokenizer: Tokenizer, first: int) -> Measured:
        reading.check()
        kind, key, inputs = self._setting.kind, (reading.scope, picture.digest), None
        if (seen := self._cache.get(key)) is None:
            inputs = self._loaded_processor()(picture)
            self._cache.add(key, seen := Seen(kind.layout(inputs, tokenizer.token_id)))
            reading.room -= sum(getattr(value, "nbytes", 0) for value in inputs.values())
        picture.forget_file()
        nbytes = kind.row_bytes * sum(map(len, seen.layout.runs))
        return Measured(picture, first, seen.layout, nbytes, seen.images, inputs if reading.room >= 0 else None)

    def see(self, reading: Reading, image: Measured) -> Sequence[_core.Image]:
        reading.check()
        picture, key = image.picture, (reading.scope, image.picture.digest)
        if rows := self._cache.rows(key):
            return rows
        inputs = image.inputs or self._loaded_processor()(picture)
        with self._tower_lock:
            reading.check()
            if meanwhile := self._cache.rows(key):
                return meanwhile
            seen = self._cut(picture, image.layout, self._loaded_tower()(picture.name, inputs))
            self._cache.add(key, seen)
        return seen.images

    def _cut(self, picture: Picture, layout: Layout, rows: np.ndarray) -> Seen:
        if rows.shape[1] != (tokens := sum(map(len, layout.runs))):
            raise ConfigError(
                f"the vision tower made {rows.shape[1]} rows of {picture.name}, and the image processor {tokens} "
                "tokens; use the processor's files that belong to this model"
            )
        parts = enumerate(np.split(rows, len(layout.runs), axis=1))
        images = [
            _core.Image(picture.digest + b"%d %d" % (self._version, n), np.ascontiguousarray(part), layout.columns)
            for n, part in parts
        ]
        return Seen(layout, images)

    def check(self, request: _core.RequestSpec) -> None:
        if name := self._setting.tower_adapters.get(request.adapter):
            raise InputError(f"the adapter {name} changes the vision tower, and so takes no images; {MERGE_ADVICE}")

    def update(self, source: Any, update_engine: Callable[[Any], None]) -> None:
        source = _rereadable(source)
        with self.lock.exclusive():
            update_engine(source)
            self._absence = ""
            try:
                if not self._weights.update(named_tensors(source, self._setting.family)):
                    return
            except Error as error:  # Text does not need the tower, so the update stands.
                self.refusal = f"the vision tower has missed an update ({error}); load the model again"
                self._weights.tensors.clear()
            self._version += 1
            self._cache.clear()
            self._unload()

    def sleep(self, stop_engine: Callable[[], None]) -> None:
        with self.lock.exclusive():
            stop_engine()
            self._absence = "the model is asleep; call wake or update_weights"
            self._unload()

    def wake(self, wake_engine: Callable[[], None]) -> None:
        with self.lock.exclusive():
            wake_engine()
            self._absence = ""

    def close(self) -> None:
        self._absence = "the model is closed; load it again"
        self._unload()
        self._cache.clear()
        self._weights.tensors.clear()

    def _unload(self) -> None:
        with self._tower_lock:
            if self._tower is not None:
                self._tower.close()
            self._tower = None

    def companions(self) -> dict[str, bytes]:
        with self.lock.shared():
            return self._weights.companion()
