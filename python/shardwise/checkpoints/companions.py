"""The small files that are saved with a model's weights."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.numpy

from shardwise import _core
from shardwise.checkpoints.comparison import matrices_of
from shardwise.checkpoints.files import is_file
from shardwise.checkpoints.tensors import StoredTensor

HEAD_NAME = "head.safetensors"  # In a pre-sharded folder: a task head or a pooler, which the engine does not run.
TOWER_NAME = "vision.safetensors"  # There too: the vision tower, whole. It is read only for images.
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
SETTINGS_NAME = "generation_config.json"
VOCABULARIES = ["tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt"]
_TOKENIZER_FILES = [
    *VOCABULARIES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
    f"{_core.TEMPLATES_FOLDER}/*.jinja",
]
_MODEL_FILES = ["config.json", SETTINGS_NAME, HEAD_NAME, *PROCESSOR_FILES]
COMPANIONS = _MODEL_FILES + _TOKENIZER_FILES


def _read_matching(folder: Path, patterns: list[str]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if is_file(path))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def pack_head(stored: Mapping[str, StoredTensor]) -> dict[str, bytes]:
    """The companion that holds these tensors, in float32, if there are any."""
    arrays = {name: m.rows(0, m.size[0]).reshape(stored[name].shape) for name, m in matrices_of(stored).items()}
    return {HEAD_NAME: safetensors.numpy.save(arrays)} if arrays else {}


def read_companions(folder: Path, tokenizer_folder: Path | None = None) -> dict[str, bytes]:
    return _read_matching(folder, _MODEL_FILES) | _read_matching(tokenizer_folder or folder, _TOKENIZER_FILES)
