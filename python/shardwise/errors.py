"""Every error derives from `Error` and from the built-in class that fits it."""


class Error(Exception):
    """The base of all shardwise errors."""


class ArgumentError(Error, TypeError):
    """An argument is unknown, or of the wrong type."""


class ConfigError(Error, ValueError):
    """The model's config or a load option cannot be honoured."""


class CheckpointError(Error, ValueError):
    """The model's files are damaged, or do not fit its config."""


class NotFoundError(Error, FileNotFoundError):
    """The model, or one of its files, is not there."""


class SaveError(Error, OSError):
    """A model could not be saved. What the folder held before is still whole."""


class UnsupportedError(Error, NotImplementedError):
    """shardwise does not do what was asked."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is needed, and not installed."""


class InputError(Error, ValueError):
    """A request cannot be served. The model stays usable."""


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out. A model that had loaded stays usable."""


class DeviceError(Error, RuntimeError):
    """The hardware, its driver or its number type failed the model."""


class NonFiniteError(DeviceError):
    """The logits hold NaN or infinity. The model stays usable."""


class RankTimeoutError(Error, TimeoutError):
    """A rank waited too long for another."""


class StateError(Error, RuntimeError):
    """The model is closed, or has failed."""
