"""Reads the config of DeepSpeed's `initialize` as fields of init_inference. docs/deepspeed.md says what each does."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from shardwise.checkpoints.files import read_json
from shardwise.errors import ConfigError, UnsupportedError

_TYPES = {"fp16": "float16", "bf16": "bfloat16", "bfloat16": "bfloat16"}
_TRAINING_SECTIONS = ("optimizer", "scheduler", "compression_training")
_TRAINING_SWITCHES = ("hybrid_engine", "quantize_training", "progressive_layer_drop")
_AUTOCASTS = ("amp", "torch_autocast")


def refuse_training(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} is for training, and shardwise does not train; remove it to only generate, or stay on DeepSpeed"
    )


def read_file_or_dict(config: Any) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        return read_json(Path(config))
    if not isinstance(config, Mapping):
        raise ConfigError(f'config={config!r} is no dict or path of a JSON file; give one with "zero_optimization"')
    return dict(config)


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(section := config.get(name) or {}, Mapping):
        raise ConfigError(f"{name}={section!r} is no dict; give one, or remove it")
    return section


def _is_enabled(config: Mapping[str, Any], name: str) -> bool:
    """Only Trainer fills in "auto", so here it selects the default."""
    enabled = _section(config, name).get("enabled")
    if enabled not in (True, False, None, "auto"):
        raise ConfigError(f"{name}.enabled={enabled!r} is no truth value; give True or False")
    return bool(enabled) and enabled != "auto"


def _refuse_other_uses(config: Mapping[str, Any]) -> None:
    for name in (*_TRAINING_SECTIONS, *_TRAINING_SWITCHES):
        if _is_enabled(config, name) if name in _TRAINING_SWITCHES else config.get(name):
            refuse_training(f'the config\'s "{name}"')
    if (stage := _section(config, "zero_optimization").get("stage", 0)) not in (3, "3"):
        raise UnsupportedError(
            f"zero_optimization.stage={stage!r} is for training, and shardwise does not train; "
            "to only generate, set it to 3 or use init_inference"
        )
    for name in _AUTOCASTS:
        if _is_enabled(config, name):
            raise UnsupportedError(f"{name} is not supported; enable fp16 or bf16 in its place")
    if (ranks := _section(config, "tensor_parallel").get("autotp_size")) not in (None, 0, 1):
        raise UnsupportedError(f"autotp_size={ranks!r} is not supported; use init_inference with tensor_parallel")


def _dtype(config: Mapping[str, Any]) -> str | None:
    enabled = {dtype for name, dtype in _TYPES.items() if _is_enabled(config, name)}
    if len(enabled) > 1:
        raise ConfigError("fp16 and bf16 are both enabled; enable one")
    return next(iter(enabled), None)


def _quantization(config: Mapping[str, Any]) -> str | None:
    section = _section(config, "weight_quantization")
    if section.get("post_init_quant"):
        raise UnsupportedError(
            "weight_quantization.post_init_quant is not supported; use quantized_initialization, for all layers"
        )
    if not (given := _section(section, "quantized_initialization")):
        return None
    if (bits := given.get("num_bits")) not in (4, 8):
        raise ConfigError(f"weight_quantization has num_bits={bits!r}; use 4 or 8")
    if unused := sorted(given.keys() - {"num_bits"}):
        message = f"weight_quantization gives shardwise's own int{bits} weights, so it ignores {', '.join(unused)}"
        warnings.warn(message, stacklevel=4)
    return f"int{bits}"


def inference_fields(given: Any) -> dict[str, Any]:
    """The other sections size batches, logs and buffers, and change no result."""
    config = read_file_or_dict(given)
    _refuse_other_uses(config)
    zero = {name: value for name, value in config["zero_optimization"].items() if name != "stage"}
    return {"dtype": _dtype(config), "quantize": _quantization(config), "zero": zero}
