"""Rotary frequencies and ALiBi slopes. They are data to the engine, so a new scheme needs no kernel."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardwise._core import RotaryScaling, RotarySpec
from shardwise.errors import ConfigError
from shardwise.families.blocks import changed
from shardwise.families.config import ConfigReader

Floats = npt.NDArray[np.float32]

LONGEST_CONTEXT = 2**24  # The engine's own limit.


class Positions(NamedTuple):
    rotary: RotarySpec
    context: int  # Some kinds of scaling lengthen it.


def rope_parameters(config: ConfigReader, kind_of_layer: str | None = None) -> dict[str, Any]:
    """The rotary settings under their current names, however this version of transformers stores them."""
    older = {
        "rope_theta": config.get("rope_theta", config.get("rotary_emb_base", 10000.0)),
        "partial_rotary_factor": config.get("partial_rotary_factor", config.get("rotary_pct", 1.0)),
        "max_position_embeddings": config.size("max_position_embeddings"),
        "original_max_position_embeddings": config.get(
            "original_max_position_embeddings", config.max_position_embeddings
        ),
    }
    given = config.get("rope_parameters", config.get("rope_scaling", {}))
    if kind_of_layer in given:
        given = given[kind_of_layer]
    elif kind_of_layer == "sliding_attention":
        given = {"rope_theta": config.get("rope_local_base_freq")}
    parameters = {**older, **{name: value for name, value in given.items() if value is not None}}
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


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _yarn(frequencies: Floats, parameters: dict[str, Any]) -> tuple[Floats, float]:
    """Slows the long waves too, with a ramp over the pairs. Also returns the gain."""
    factor, pairs = _positive(parameters, "factor"), len(frequencies)

    def pair_that_turns(times: float) -> float:
        period = _positive(parameters, "original_max_position_embeddings") / (2 * math.pi * times)
        return pairs * math.log(period, parameters["rope_theta"])

    gain = functools.partial(_yarn_gain, factor)
    low, high = pair_that_turns(parameters.get("beta_fast") or 32), pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    strengths = parameters.get("mscale", 0), parameters.get("mscale_all_dim", 0)
    stretched = np.asarray(frequencies * (1 - slowed + slowed / factor), np.float32)
    return stretched, gain(strengths[0]) / gain(strengths[1]) if all(strengths) else gain(1)


def _divided(frequencies: Floats, parameters: dict[str, Any], name: str) -> list[float]:
    factors = parameters.get(name)
    if not isinstance(factors, list | tuple) or len(factors) != len(frequencies):
        raise ConfigError(f"the model's rotary settings have {name}={factors!r}; give {len(frequencies)} numbers")
    return list((frequencies / np.array([_positive({name: each}, name) for each in factors], np.float32)).tolist())


def _base_frequencies(dimensions: int, parameters: dict[str, Any]) -> Floats:
    """Radians a position for each pair, rounded to float32 where transformers rounds them."""
    if dimensions % 2 != 0:
        raise ConfigError(
            f"the model rotates {dimensions} dimensions of a head, which make no pairs; correct the config"
        )
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(max(dimensions, 1))
    periods = _positive(parameters, "rope_theta") ** exponents.astype(np.float64)
    frequencies: Floats = np.reciprocal(periods.astype(np.float32))
    return frequencies


def _context(parameters: dict[str, Any]) -> int:
    """Scaling lets a model run `factor` times the context that it was first trained on."""
    kind, stated = parameters.get("rope_type", "default"), int(parameters["max_position_embeddings"])
    if kind in ("default", "proportional") or "factor" not in parameters:
        return stated
    original = stated if kind in ("dynamic", "linear") else _positive(parameters, "original_max_position_embeddings")
    if kind in ("llama3", "longrope") and stated > original:  # These state the longer context that they were tuned for.
        return stated
    return max(stated, int(min(original * _positive(parameters, "factor"), LONGEST_CONTEXT)))


def rotary(dimensions: int, parameters: dict[str, Any]) -> Positions:
    frequencies, kind = _base_frequencies(dimensions, parameters), parameters.get("rope_type", "default")
    context: int = parameters["max_position_embeddings"]
    fields: dict[str, Any] = {}
    if kind in ("yarn", "longrope"):
        original = _positive(parameters, "original_max_position_embeddings")
        parameters = {"factor": context / original, **parameters}
        factor = _positive(parameters, "factor")
        if kind == "yarn":
            frequencies, gain = _yarn(frequencies, parameters)
        else:
            gain = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
            fields |= {"scaling": RotaryScaling.SWITCHED, "threshold": int(original)}
            fields["long_frequencies"] = _divided(frequencies, parameters, "long_factor")
            frequencies = np.array(_divided(frequencies, parameters, "short_factor"), np.float32)
        fields["gain"] = _positive({"attention_factor": gain, **parameters}, "attention_factor")
    elif kind == "dynamic":
        fields |= {"scaling": RotaryScaling.DYNAMIC, "threshold": context}
        fields["factor"] = _positive(parameters, "factor")
    elif kind == "linear":
        frequencies = frequencies / np.float32(_positive(parameters, "factor"))
    elif kind == "proportional":  # The slower pairs stand still.
        frequencies = frequencies / np.float32(_positive({"factor": 1, **parameters}, "factor"))
        frequencies[int(_positive(parameters, "partial_rotary_factor") * dimensions // 2) :] = 0
    elif kind == "llama3":
        frequencies = _stretch_long_waves(frequencies, parameters)
    elif kind != "default":
        raise ConfigReader.refusal(
            "rope_type", kind, "the types are default, linear, dynamic, yarn, longrope, llama3 and proportional"
        )
    return Positions(changed(RotarySpec(), frequencies=frequencies.tolist(), **fields), _context(parameters))


def whole_rotary(head_dim: int, parameters: dict[str, Any]) -> Positions:
    if (share := parameters["partial_rotary_factor"]) != 1 and parameters["rope_type"] != "proportional":
        raise ConfigReader.refusal("partial_rotary_factor", share, "this family rotates whole heads")
    return rotary(head_dim, parameters)


def partial_rotary(head_dim: int, parameters: dict[str, Any]) -> Positions:
    share = 1 if parameters["rope_type"] == "proportional" else parameters["partial_rotary_factor"]
    return rotary(int(head_dim * share), parameters)


def local_rotary(head_dim: int, config: ConfigReader) -> RotarySpec:
    """For layers with a window, where they have settings of their own."""
    parameters = rope_parameters(config, "sliding_attention")
    if (kind := parameters["rope_type"]) in ("dynamic", "longrope"):
        raise config.refusal("rope_type", kind, "layers with a window take no type that changes with the length")
    return whole_rotary(head_dim, parameters).rotary


def yarn_score_gain(parameters: dict[str, Any]) -> float:
    """Latent attention rotates only a part of a head, so it applies YaRN's gain for all dimensions to the scores."""
    if parameters["rope_type"] == "default" or not parameters.get("mscale_all_dim"):
        return 1
    return _yarn_gain(_positive(parameters, "factor"), parameters["mscale_all_dim"]) ** 2


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series down to 2^-8 for a power of two of heads. Any more take the steps in between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-4 * step / whole) for step in steps]
