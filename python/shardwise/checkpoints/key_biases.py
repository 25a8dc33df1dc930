"""Finds attention layers whose scores an fp8 KV cache would drown."""

import warnings
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from shardwise import _core
from shardwise.checkpoints.views import Tensors

_ROUNDING = 0.026  # The relative error of E4M3, as a root mean square.
_TOLERABLE = 1.0  # The deviation of a score, in nats.


def _heads(tensors: Tensors, name: str, heads: int, size: int) -> npt.NDArray[np.float32]:
    values = np.empty((heads * size, 1), np.float32)
    tensors[name].read_rows(heads * size, 0, values)
    return values.reshape(heads, size)


def _biases(layer: int) -> tuple[str, str]:
    return f"layers.{layer}.query.bias", f"layers.{layer}.key.bias"


def _biased_layers(spec: _core.ModelSpec) -> Iterator[tuple[int, _core.AttentionSpec]]:
    """Those whose queries and keys have biases that no norm follows."""
    sizes = spec.required_tensors()
    for layer, (first, *_) in enumerate(spec.layers):
        block = first.attention if isinstance(first, _core.ParallelSpec) else first
        if isinstance(block, _core.AttentionSpec) and not block.head_norms and set(_biases(layer)) <= sizes.keys():
            yield layer, block


def examined_biases(spec: _core.ModelSpec) -> list[str]:
    """The tensors that `warn_of_large_keys` reads."""
    return [name for layer, _ in _biased_layers(spec) for name in _biases(layer)]


def warn_of_large_keys(spec: _core.ModelSpec, tensors: Tensors) -> None:
    """A large bias uses up a key's few bits whatever its scale, and the query's bias then multiplies the error."""
    deviations = {}
    for layer, block in _biased_layers(spec):
        query, key = _biases(layer)
        keys = _heads(tensors, key, block.kv_heads, block.head_dim).repeat(block.heads // block.kv_heads, axis=0)
        terms = _heads(tensors, query, block.heads, block.head_dim) * keys
        deviations[layer] = _ROUNDING * block.scale * float(np.linalg.norm(terms, axis=1).max())
    if deviations and (deviation := max(deviations.values())) > _TOLERABLE:
        warnings.warn(
            f"layer {max(deviations, key=deviations.__getitem__)}'s key and query biases are so large that "
            f'kv_cache_dtype="fp8" moves its attention scores by about {deviation:.1f}; check the answers, or omit it',
            stacklevel=2,
        )
