"""The files that sentence-transformers saves beside a model: its list of modules, and each one's config and weights."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from shardwise.checkpoints.files import is_file, parse_json, read_json, read_tensors, require_inside
from shardwise.checkpoints.repository import Repository
from shardwise.checkpoints.tensors import StoredTensor
from shardwise.errors import CheckpointError, NotFoundError

LIST_NAME = "modules.json"
SETTINGS_NAME = "config_sentence_transformers.json"
TRANSFORMER_NAMES = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "xlm-roberta")]
MODULE_FILES = [LIST_NAME, SETTINGS_NAME, *TRANSFORMER_NAMES, "[0-9]*_*config.json"]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class ModuleFiles:
    """Keeps each file that it reads, for a save. A pre-sharded folder is flat, with "1_Pooling.config.json"."""

    def __init__(self, repository: Repository, folder: Path, *, is_flat: bool) -> None:
        self._repository, self._folder, self._is_flat = repository, folder, is_flat
        self.companions: dict[str, bytes] = {}

    def _find(self, module: str, names: Sequence[str], *, is_required: bool) -> Path | None:
        require_inside(module, self._folder / LIST_NAME)
        for name in names:
            nested = PurePosixPath(module, name)
            flat = ".".join(nested.parts)
            stored = flat if self._is_flat else str(nested)
            if is_required:
                self._repository.fetch([stored], quietly=True)
            if is_file(path := self._folder / stored):
                self.companions[flat] = path.read_bytes()
                return path
        if is_required:
            raise NotFoundError(
                f"{self._repository.name} lacks {PurePosixPath(module, names[0])}, which its {LIST_NAME} needs; "
                "restore the file, or save or download the model again"
            )
        return None

    def modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each."""
        path = self._find("", [LIST_NAME], is_required=True)
        assert path is not None
        entries = parse_json(path)
        is_listed = isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)
        if not is_listed or not all(isinstance(entry.get(key), str) for entry in entries for key in ("type", "path")):
            raise CheckpointError(f"{path} is no list of modules, each with a type and a path; save the model again")
        return [(entry["type"], entry["path"]) for entry in entries]

    def config(self, module: str, names: Sequence[str], *, is_required: bool = False) -> tuple[str, dict[str, Any]]:
        """The name, for messages, and the fields of the first of these files that a module has."""
        path = self._find(module, names, is_required=is_required)
        name = PurePosixPath(module, path.name if path and not module else names[0])
        return f"{self._repository.name}'s {name}", read_json(path) if path else {}

    def tensors(self, module: str) -> dict[str, StoredTensor]:
        path = self._find(module, _WEIGHTS, is_required=True)
        assert path is not None
        return read_tensors([path])
