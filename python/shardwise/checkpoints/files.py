"""What the readers of every layout do with files."""

import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from shardwise._util.text_files import read_text
from shardwise.checkpoints.pickles import peek_pickle, read_pickle
from shardwise.checkpoints.safetensors import read_header
from shardwise.checkpoints.tensors import StoredTensor
from shardwise.errors import CheckpointError, NotFoundError


def is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on odd names


def parse_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, CheckpointError))
    except CheckpointError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}; correct the file or download it again") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := parse_json(path), dict):
        raise CheckpointError(f"{path} does not hold a JSON object; correct the file or download it again")
    return content


def require_inside(name: str, named_by: object) -> None:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise CheckpointError(f"{named_by} names {name}, which is outside the model's folder; correct it")


def read_tensors(paths: Iterable[Path], *, peek: bool = False) -> dict[str, StoredTensor]:
    """The tensors of safetensors and PyTorch files, each of which may be in only one. `peek` skips checksums."""
    unpickle = peek_pickle if peek else read_pickle
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        if not is_file(path):
            raise NotFoundError(f"{path} is missing; restore it, or save or download the model again")
        for tensor in read_header(path) if path.suffix == ".safetensors" else unpickle(path).tensors:
            if tensor.name in tensors:
                raise CheckpointError(
                    f"tensor {tensor.name} is in both {tensors[tensor.name].origin} and {tensor.origin}; "
                    "save or download the model again"
                )
            tensors[tensor.name] = tensor
    return tensors
