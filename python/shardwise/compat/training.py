"""DeepSpeed's training interface, as far as other libraries look for it."""

from typing import Any, NoReturn

from shardwise.errors import UnsupportedError


def initialize(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("shardwise does not train or run ZeRO; use init_inference, or stay on DeepSpeed for that")


class DeepSpeedEngine:
    """accelerate and transformers ask whether a model is one. None is."""

    def __init__(self, *_: Any, **__: Any) -> None:
        initialize()
