"""Run Hugging Face transformers split across GPUs or CPU sockets."""

import importlib
import importlib.metadata
from typing import TYPE_CHECKING, Any

from shardwise._util import extras
from shardwise.errors import Error
from shardwise.loading import load
from shardwise.model import Model
from shardwise.results import Completion, RankMemory, Score

if TYPE_CHECKING:
    from shardwise.accelerator import get_accelerator as get_accelerator
    from shardwise.comm import init_distributed as init_distributed
    from shardwise.compat.engine import InferenceEngine as InferenceEngine
    from shardwise.compat.inference import init_inference as init_inference
    from shardwise.compat.on_device import OnDevice as OnDevice
    from shardwise.compat.zero_inference import initialize as initialize

__all__ = ["Completion", "Error", "Model", "RankMemory", "Score", "load"]

# DeepSpeed's names. They need PyTorch, so they are imported when first used.
_HOMES = {
    "DeepSpeedEngine": "compat.zero_inference",
    "InferenceEngine": "compat.engine",
    "OnDevice": "compat.on_device",
    "get_accelerator": "accelerator",
    "init_distributed": "comm",
    "init_inference": "compat.inference",
    "initialize": "compat.zero_inference",
}
_SUBMODULES = ("accelerator", "comm", "module_inject", "runtime", "zero")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.metadata.version("shardwise")
    if name not in _HOMES and name not in _SUBMODULES:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    extras.require_torch(f"shardwise.{name}")
    module = importlib.import_module(f"shardwise.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module
