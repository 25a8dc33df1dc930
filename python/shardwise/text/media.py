"""The parts of messages that are not text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwise.errors import InputError, UnsupportedError

_IMAGES = ("image", "image_url", "input_image")
_MEDIA = (*_IMAGES, "images", "video", "video_url", "audio", "audio_url", "input_audio")
_SOURCES = ("image", "url", "path", "image_url")


class Source(NamedTuple):
    name: str  # Where the caller put it.
    value: Any


@dataclass
class ChatImages:
    """How a model marks an image in its prompt. Encoding a chat adds its images, in the order of their marks."""

    placeholder: int
    margin: str
    sources: list[Source] = field(default_factory=list)


def _kind(part: Any) -> str | None:
    if not isinstance(part, Mapping):
        return None
    return next((kind for kind in _MEDIA if part.get("type") == kind or part.get(kind) is not None), None)


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _described(index: int, kind: str) -> str:
    return f"messages[{index}] has a part of type {kind!r}"


def first_image(messages: Any) -> str:
    """In words. It is empty if there is none."""
    for index, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        for kind in map(_kind, _parts(message)):
            if kind in _IMAGES:
                return _described(index, kind)
    return ""


def _source(name: str, part: Mapping[str, Any]) -> Source:
    value = next((part[key] for key in _SOURCES if part.get(key) is not None), None)
    if isinstance(value, Mapping):
        value = value.get("url")
    if value is None and isinstance(part.get("base64"), str):
        value = part["base64"] if part["base64"].startswith("data:") else f"data:;base64,{part['base64']}"
    if value is None:
        raise InputError(f'{name} holds no image; give one as in {{"type": "image", "image": "photo.jpg"}}')
    return value if isinstance(value, Source) else Source(name, value)


def with_sources(messages: Sequence[Mapping[str, Any]], *, takes_images: bool) -> Iterator[Mapping[str, Any]]:
    """Gives all images one form. For other media a template would write a placeholder with nothing behind it."""
    for index, message in enumerate(messages):
        if kind := _kind(message):
            raise UnsupportedError(f"{_described(index, kind)} beside its content; give images as parts of the content")
        parts = []
        for place, part in enumerate(_parts(message)):
            if (kind := _kind(part)) in _IMAGES and takes_images:
                part = {"type": "image", "image": _source(f"messages[{index}].content[{place}]", part)}
            elif kind:
                reason = "only generate and stream take images" if kind in _IMAGES else "shardwise takes no such part"
                raise UnsupportedError(f"{_described(index, kind)}, and {reason}; leave it out")
            elif isinstance(part, Mapping):  # A dataset gives each part the keys of all, and templates look for those.
                part = {key: value for key, value in part.items() if key not in _MEDIA}
            parts.append(part)
        yield {**message, "content": parts} if parts else message


def is_image(part: Any) -> bool:
    """After `with_sources`."""
    return isinstance(part, Mapping) and part.get("type") == "image"


def images_of(message: Mapping[str, Any]) -> list[Any]:
    return list(filter(is_image, _parts(message)))


def take_sources(messages: Sequence[dict[str, Any]]) -> list[Source]:
    """Leaves only the type of each image, which is all that a template needs."""
    sources = [part["image"] for message in messages for part in images_of(message)]
    for message in filter(images_of, messages):
        message["content"] = [{"type": "image"} if is_image(part) else part for part in message["content"]]
    return sources
