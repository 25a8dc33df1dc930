"""A tokenizer's files, as transformers' tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

from shardwise._util.extras import from_transformers
from shardwise._util.text_files import read_text
from shardwise.checkpoints.companions import VOCABULARIES
from shardwise.checkpoints.files import read_json
from shardwise.errors import CheckpointError

_PROCESSOR_TEMPLATE = "chat_template.json"  # Where some models with a vision tower keep their only one.
_TEXT_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer*.json",
    "vocab.json",
    "vocab.txt",
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def _mirror(folder: Path, mirror: Path) -> None:
    """transformers takes a byte-order mark for text, so it gets copies of the text files and links to the others."""
    for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()):
        copy = mirror / path.relative_to(folder)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(read_text(path, CheckpointError).encode())
    for path in folder.iterdir():
        if not (mirror / path.name).exists():
            (mirror / path.name).symlink_to(path.absolute())


def load_pretrained(folder: Path) -> Any:
    tokenizers = from_transformers("AutoTokenizer")
    with tempfile.TemporaryDirectory(prefix="shardwise-tokenizer-") as mirror:
        _mirror(folder, Path(mirror))
        try:
            tokenizer = tokenizers.from_pretrained(mirror, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exception.
            reason = str(error).replace(mirror, str(folder))
            raise CheckpointError(
                f"cannot load the tokenizer in {folder}: {reason}; restore its files, or remove them to work with ids"
            ) from error
    if not tokenizer.chat_template and (folder / _PROCESSOR_TEMPLATE).is_file():
        tokenizer.chat_template = read_json(folder / _PROCESSOR_TEMPLATE).get("chat_template")
    return tokenizer
