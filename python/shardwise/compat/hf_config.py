"""Makes transformers' HfDeepSpeedConfig a plain holder of its config, where `import deepspeed` means shardwise.

The real one demands DeepSpeed's package, and switches from_pretrained to a path on which only rank 0 reads weights.
Without it every process loads the model in the usual way. Nothing here imports PyTorch or transformers.
"""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from shardwise.compat.zero_config import read_file_or_dict, refuse_training

_MODULE = "transformers.integrations.deepspeed"


def _hold_config(self: Any, config_file_or_dict: Any) -> None:
    self.config = read_file_or_dict(config_file_or_dict)


def _refuse_trainer(self: Any, config_file_or_dict: Any) -> None:
    refuse_training("Trainer's deepspeed argument")


def _patch(module: ModuleType) -> None:
    """In place, since the script may have imported the class already."""
    module.HfDeepSpeedConfig.__init__ = _hold_config
    module.HfTrainerDeepSpeedConfig.__init__ = _refuse_trainer


class _PatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None and spec.origin is not None:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _patch(module)


def install() -> None:
    """Takes effect now, or when transformers' module is imported."""
    if _MODULE in sys.modules:
        _patch(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _PatchingFinder())
