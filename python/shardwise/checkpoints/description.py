"""The JSON with which DeepSpeed scripts name a checkpoint's files."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise.checkpoints.companions import HEAD_NAME
from shardwise.checkpoints.deepspeed import read_shards
from shardwise.checkpoints.files import is_file, read_json, read_tensors, require_inside
from shardwise.checkpoints.megatron import read_megatron
from shardwise.checkpoints.quantized.config import read_quantization
from shardwise.checkpoints.quantized.reader import read_quantized
from shardwise.checkpoints.sharded import read_sharded
from shardwise.checkpoints.tensors import StoredTensor
from shardwise.checkpoints.views import Tensors, canonical_tensors
from shardwise.errors import CheckpointError, NotFoundError
from shardwise.families.family import Family

DESCRIPTION_NAME = "ds_inference_config.json"
_TYPES = ("ds_model", "bloom", "megatron", "shardwise")


def describe_sharded(folder: str) -> bytes:
    """The description of one of our own folders. Its type keeps DeepSpeed from misreading it."""
    fields = {"type": "shardwise", "version": 1.0, "base_dir": folder, "checkpoints": [_core.MANIFEST_NAME]}
    return json.dumps(fields, indent=1).encode() + b"\n"


class Description:
    def __init__(self, source: Mapping[str, Any] | Path, base_dir: str = "") -> None:
        self._fields = read_json(source) if isinstance(source, Path) else source
        self._name = str(source) if isinstance(source, Path) else "the checkpoint's description"
        self._type = str(self._fields.get("type")).lower()
        if self._type not in _TYPES:
            raise self._refusal("type", '"ds_model", "BLOOM" or "Megatron"')
        self._common, self._shards = self._file_lists()

        # A saved base_dir goes stale when its folder moves, and still names the original when it is copied.
        beside = [str(source.parent)] if isinstance(source, Path) else []
        saved = [self._text("base_dir")] if self._fields.get("base_dir") else []
        given = [base_dir] if base_dir else []
        self._folders = [*beside, *given, *saved] if self._type == "shardwise" else [*saved, *given, *beside, "."]
        if self._type == "shardwise" and beside and not given and any(Path(beside[0]).glob("rank-*.safetensors")):
            self._folders = beside  # A copy that has lost its manifest must not give way to the original.

    def _refusal(self, key: str, wanted: str) -> CheckpointError:
        return CheckpointError(f"{self._name} has {key}={self._fields.get(key)!r:.200}; give {wanted}")

    def _text(self, key: str) -> str:
        if not isinstance(self._fields[key], str | os.PathLike):
            raise self._refusal(key, "text")
        return str(os.fspath(self._fields[key]))

    def _file_lists(self) -> tuple[list[str], list[str]]:
        """The files that all ranks read, and the others."""
        listed = self._fields.get("checkpoints")
        parts = listed if isinstance(listed, Mapping) else {"tp": listed}
        lists: list[Any] = [parts.get("non_tp", parts.get("non-tp", [])), parts.get("tp")]
        for names in lists:
            if not isinstance(names, list | tuple) or not all(isinstance(name, str | os.PathLike) for name in names):
                raise self._refusal("checkpoints", 'a list of files, or {"non_tp": [...], "tp": [...]}')
        common, shards = ([os.fspath(name) for name in names] for names in lists)
        # The oldest saves repeat the common file for each rank, in one list with the shards.
        common = list(dict.fromkeys(common + [name for name in shards if name.endswith("non-tp.pt")]))
        shards = [name for name in shards if not name.endswith("non-tp.pt")]
        if not shards and (common or self._type not in ("ds_model", "bloom")):
            raise self._refusal("checkpoints", "at least one file")
        for name, count in Counter(map(os.path.normpath, common + shards)).items():
            if count > 1:
                raise CheckpointError(f"{self._name} lists {name} {count} times; list every file once")
        return common, shards

    def folder(self) -> Path:
        """The first place that holds any of the files, so that two saves are never mixed."""
        names = [name for name in self._common + self._shards if not Path(name).is_absolute()]
        for name in names:
            require_inside(name, self._name)
        found = (Path(folder) for folder in self._folders if any(is_file(Path(folder, name)) for name in names))
        return next(found, Path(self._folders[0] if self._folders else "."))

    def unlisted_folder(self) -> Path | None:
        """The model's folder, if no file is listed, as when a script looks for .bin files among safetensors."""
        if self._shards:
            return None
        if not (named := [folder for folder in self._folders[:-1] if folder]):  # The last is the working directory.
            raise self._refusal("checkpoints", "at least one file, or a base_dir that holds the model")
        if found := next((folder for folder in named if os.path.isdir(folder)), None):  # noqa: PTH112 - odd names
            return Path(found)
        raise NotFoundError(f"{self._name} lists no files, and its base_dir {named[0]} is no folder; correct it")

    def _paths(self, names: list[str]) -> list[Path]:
        folder = self.folder()
        for name in names:
            if not is_file(folder / name):
                raise NotFoundError(
                    f"{self._name} lists {name}, and there is no {folder / name}; restore the file, or set base_dir"
                )
        return [folder / name for name in names]

    def _saved_ranks(self) -> int:
        key = "mp_size" if "mp_size" in self._fields else "tp_size"
        named = {found[1] for name in self._shards if (found := re.search(r"tp_(\d+)_\d+\.pt$", name))}
        ranks = self._fields.get(key, len(named) or len(self._shards))
        if type(ranks) is not int or ranks < 1:
            raise self._refusal(key, "the number of ranks that saved it")
        return ranks

    def _holds_whole_tensors(self) -> bool:
        split = str(self._fields.get("parallelization", "tp" if self._common else "pp")).lower()
        if split not in ("pp", "tp"):
            raise self._refusal("parallelization", '"pp" for whole tensors or "tp" for shards')
        return split == "pp"

    @functools.cached_property
    def stored(self) -> dict[str, StoredTensor]:
        """The whole tensors that have transformers' names. Among shards, those are in the files that all ranks read."""
        if self._type == "shardwise":
            head = _core.companions_folder(self._paths(self._shards)[0].parent) / HEAD_NAME
            return read_tensors([head] if is_file(head) else [])
        if self._type == "megatron":
            return {}
        return read_tensors(self._paths(self._common + self._shards if self._holds_whole_tensors() else self._common))

    def tensors(self, family: Family, spec: _core.ModelSpec, config: Mapping[str, Any] | None = None) -> Tensors:
        """The fields of the model's `config` say how whole tensors are quantised."""
        if not self._shards:
            raise self._refusal("checkpoints", "at least one file")
        common, shards = self._paths(self._common), self._paths(self._shards)
        if self._type == "shardwise":
            return read_sharded(shards[0].parent, spec)
        if self._type == "megatron":
            return read_megatron(spec, shards, self._fields.get("version"), self._name)
        if not self._holds_whole_tensors():
            return read_shards(family, spec, common, shards, self._saved_ranks(), self._name)
        if config and (quantization := read_quantization(config)):
            quantization.refuse_other_width(spec.quantization, self._name)
            return read_quantized(family, spec, self.stored, quantization, config)[0]
        return canonical_tensors(family, spec, self.stored)
