"""The `adapter` of a request."""

import reprlib
from typing import Any

from shardwise import _core
from shardwise._util import arguments
from shardwise.errors import InputError

_BASE_MODEL = -1


def adapter_number(spec: _core.ModelSpec, name: Any) -> int:
    """As the engine counts them. None is the base model."""
    if name is None:
        return _BASE_MODEL
    names = spec.adapter_names
    if arguments.text("adapter", name) not in names:
        advice = f"use {', '.join(names)} or None" if names else "pass it to load, as in lora={NAME: PATH}"
        raise InputError(f"adapter={reprlib.repr(name)} is not loaded; {advice}")
    return names.index(name)
