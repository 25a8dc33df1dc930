"""Edits a config so that it has only some of its layers."""

from collections.abc import Sequence
from typing import Any

_ONE_FOR_EACH = (
    "attention_layers",
    "indexer_types",
    "layer_rope_theta",
    "layer_types",
    "layers_block_type",
    "mlp_layer_types",
    "no_rope_layers",
)
_INDICES = ("full_attn_idxs", "mlp_only_layers", "moe_layers")
_INDICES_FROM_1 = ("ple_layer_ids",)
_FIRST_SO_MANY = ("first_k_dense_replace", "num_dense_layers")
_LAST_SO_MANY = ("num_kv_shared_layers",)


def keep_layers(config: Any, kept: Sequence[int]) -> None:
    """`kept` is in order. A setting that counts steps, such as experts in every other layer, counts the kept ones."""
    count, overrides = config.num_hidden_layers, config.to_dict().get("per_layer_config")
    if overrides:
        config.per_layer_config = None
    for name, value in list(vars(config).items()):
        if value and name in _ONE_FOR_EACH:
            setattr(config, name, [value[index] for index in kept])
        elif value and name in _INDICES:
            setattr(config, name, [place for place, index in enumerate(kept) if index in value])
        elif value and name in _INDICES_FROM_1:
            setattr(config, name, [place + 1 for place, index in enumerate(kept) if index + 1 in value])
        elif value and name in _FIRST_SO_MANY:
            setattr(config, name, sum(index < value for index in kept))
        elif value and name in _LAST_SO_MANY:
            setattr(config, name, sum(index >= count - value for index in kept))
    config.num_hidden_layers = len(kept)
    if overrides:
        by_index = {int(index): fields for index, fields in overrides.items()}
        config.per_layer_config = {place: by_index[index] for place, index in enumerate(kept) if index in by_index}
