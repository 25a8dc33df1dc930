"""The one place where a user's file becomes text."""

from pathlib import Path

from shardwise.errors import ConfigError, Error


def decode(data: bytes, source: object, error: type[Error] = ConfigError) -> str:
    """UTF-8, with or without a byte-order mark. `source` names the bytes in the error."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as fault:
        raise error(
            f"{source} is not UTF-8 text (byte {fault.object[fault.start]:#04x} at offset {fault.start}); "
            "save it as UTF-8"
        ) from None


def read_text(path: Path, error: type[Error] = ConfigError) -> str:
    return decode(path.read_bytes(), path, error)
