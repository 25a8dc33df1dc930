"""The generation settings that come with a model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from shardwise import _core
from shardwise.errors import ArgumentError, InputError
from shardwise.generation.options import NAMES, OF_A_CALL, is_lacking, is_switched_off, require_known, token_ids


def read_defaults(settings: Mapping[str, Any], spec: _core.ModelSpec) -> dict[str, Any]:
    """What a model's generation_config.json sets. A setting that shardwise lacks is kept, for a call to refuse."""
    defaults = {
        name: value
        for name, value in settings.items()
        if value is not None
        and name not in OF_A_CALL
        and (name in NAMES or (not is_switched_off(name, value) and is_lacking(name)))
    }
    if "eos_token_id" in defaults:  # An id that the model lacks can never be sampled.
        ends = token_ids("eos_token_id", defaults["eos_token_id"])
        defaults["eos_token_id"] = [token for token in ends if 0 <= token < spec.vocabulary]
    return defaults


def overridden(defaults: Mapping[str, Any], changes: Mapping[str, Any], spec: _core.ModelSpec) -> dict[str, Any]:
    """The defaults as if the model's file held these changes."""
    for name in changes:
        require_known(name)
        if name in OF_A_CALL:
            raise ArgumentError(f"{name} is no setting of a model; give it with each request")
    return read_defaults({**defaults, **changes}, spec)


@contextlib.contextmanager
def blaming_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[None]:
    """Says so when a value that is refused came from the model's files, and not from the caller."""
    try:
        yield
    except (ArgumentError, InputError) as error:
        name = str(error).partition("=")[0]
        if name not in defaults or name in given:
            raise
        raise type(error)(f"{error} (the model's generation settings hold this value; pass {name} yourself)") from None
