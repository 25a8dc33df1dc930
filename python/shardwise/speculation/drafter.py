"""What every drafter with weights has, and what it needs to know of the model that it drafts for."""

import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.views import Tensors
from shardwise.families.family import Family

PREFIX = "draft."  # Of the canonical names of a drafter's tensors.


@dataclass(frozen=True)
class Target:
    """The model that checks the drafts."""

    name: str
    family: Family
    spec: _core.ModelSpec
    config: Any  # transformers' config of the decoder.
    quantize: _core.WeightFormat  # As the user asked, whatever the checkpoint holds.
    folder: ModelFolder | None  # Its files, which may hold prediction heads.
    tokenizer_folder: Path | None

    @classmethod
    def of(cls, folder: ModelFolder, family: Family, spec: _core.ModelSpec, quantize: _core.WeightFormat) -> "Target":
        return cls(folder.name, family, spec, folder.config(), quantize, folder, folder.companions)


class Drafter(abc.ABC):
    """It is made from configs alone. `spec` is an estimate until the tensors have been read."""

    name: str  # For messages.
    spec: _core.DraftSpec

    @abc.abstractmethod
    def read(self) -> Tensors:
        """Downloads the files if need be, and finds the tensors in them. Their names lack `PREFIX`."""
