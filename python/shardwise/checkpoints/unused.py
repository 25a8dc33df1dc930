"""The tensors that the engine has no place for: task heads, and those that a model may or may not run without."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardwise import _core
from shardwise.errors import CheckpointError
from shardwise.families.family import Family

_log = logging.getLogger("shardwise.checkpoints")

# Older checkpoints store masks and rotary tables, which transformers works out from the config.
BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".causal_mask", ".inv_freq", ".position_ids")
_HASHES = (".layer_multipliers", ".ngram_heads_vocab_sizes", ".ngram_heads_offsets")  # Likewise, but checked.
_TASK_HEADS = ("classifier.", "multiple_choice_head.", "qa_outputs.", "score.")
MAX_PREDICTION_LAYERS = 64


def is_task_head(name: str, family: Family, spec: _core.ModelSpec) -> bool:
    """Whether a tensor belongs to a classifier, a pooler or the like. Encoders have heads of many names."""
    return name.startswith(_TASK_HEADS) if spec.causal else not family.is_in_body(name)


def _prediction_layers(spec: _core.ModelSpec, config: Mapping[str, Any]) -> tuple[str, ...]:
    """The prefixes of the layers after the last, which predict further tokens."""
    count = (config.get("text_config") or config).get("num_nextn_predict_layers")
    first, count = len(spec.layers), min(count, MAX_PREDICTION_LAYERS) if isinstance(count, int) else 0
    return tuple(f"layers.{index}." for index in range(first, first + count))


def may_be_unused(family: Family, spec: _core.ModelSpec, config: Mapping[str, Any]) -> Callable[[str], bool]:
    """Tells the tensors that the next token's logits are known not to need."""
    starts = (*_TASK_HEADS, *_prediction_layers(spec, config))
    return lambda name: (
        name.endswith(BUFFERS + _HASHES)
        or name.rpartition(".")[0].endswith(family.leftovers)
        or family.bare_name(name).startswith(starts)
        or family.is_in_tower(name)
    )


def check_unused(
    names: Iterable[str], family: Family, spec: _core.ModelSpec, config: Mapping[str, Any], model: str
) -> None:
    """transformers' own classes leave these out too. Code that comes with the model may well read them."""
    is_idle = may_be_unused(family, spec, config)
    unused = sorted(name for name in names if not is_idle(name))
    if not unused:
        return
    tensors = unused[0] + (f" and {len(unused) - 1} more tensors" if len(unused) > 1 else "")
    classes = config.get("auto_map")
    if isinstance(classes, Mapping) and any(str(auto).startswith("AutoModel") for auto in classes):
        raise CheckpointError(
            f"{model} holds {tensors}, which a {family.model_type} model lacks, and its config's auto_map names code "
            "of its own, which shardwise does not run; load it in transformers with trust_remote_code=True and pass "
            "it to init_inference, or remove auto_map from config.json to run transformers' own class"
        )
    _log.warning("%s holds %s, which its config has no use for, here or in transformers", model, tensors)
