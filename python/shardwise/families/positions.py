"""Rotary frequencies and ALiBi slopes. They are data to the engine, so a new scheme needs no kernel."""

import math
import numbers
from typing import Any

import numpy as np
import numpy.typing as npt

from shardwise.errors import ConfigError
from shardwise.families.config import ConfigReader

Floats = npt.NDArray[np.float32]


def rope_parameters(config: ConfigReader) -> dict[str, Any]:
    """The rotary settings under their current names, however this version of transformers stores them."""
    older = {
        "rope_theta": config.get("rope_theta", config.get("rotary_emb_base", 10000.0)),
        "partial_rotary_factor": config.get("partial_rotary_factor", config.get("rotary_pct", 1.0)),
    }
    scaling = config.get("rope_scaling", {})
    parameters = {**older, **config.get("rope_parameters", scaling)}
    return {"rope_type": parameters.get("type", "default"), **parameters}


def _positive(parameters: dict[str, Any], name: str) -> float:
    value = parameters.get(name)
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ConfigError(f"the model's rotary settings have {name}={value!r}; it must be a positive number")
    return float(value)


def _stretch_long_waves(frequencies: Floats, parameters: dict[str, Any]) -> Floats:
    """Llama 3 slows the waves that turn only a few times in the original context, and keeps the fast ones."""
    low, high = _positive(parameters, "low_freq_factor"), _positive(parameters, "high_freq_factor")
    turns = frequencies * _positive(parameters, "original_max_position_embeddings") / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return np.asarray(frequencies * (kept + (1 - kept) / _positive(parameters, "factor")), np.float32)


def rotary_frequencies(dimensions: int, parameters: dict[str, Any]) -> list[float]:
    """Radians a position for each pair, rounded to float32 where transformers rounds them."""
    if dimensions % 2 != 0:
        raise ConfigError(
            f"the model rotates {dimensions} dimensions of a head, which make no pairs; correct the config"
        )
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(max(dimensions, 1))
    periods = _positive(parameters, "rope_theta") ** exponents.astype(np.float64)
    frequencies: Floats = np.reciprocal(periods.astype(np.float32))
    kind = parameters.get("rope_type", "default")
    if kind == "linear":
        frequencies = frequencies / np.float32(_positive(parameters, "factor"))
    elif kind == "llama3":
        frequencies = _stretch_long_waves(frequencies, parameters)
    elif kind != "default":
        raise ConfigReader.refusal("rope_type", kind, "the rotary types are default, linear and llama3")
    return [float(frequency) for frequency in frequencies]


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series down to 2^-8 for a power of two of heads. Any more take the steps in between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-4 * step / whole) for step in steps]
