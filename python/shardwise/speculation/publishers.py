"""Tells drafters apart by their config. Publishers differ in their defaults, and in how they number layers."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from shardwise import _core
from shardwise.checkpoints.folder import ModelFolder, make_config
from shardwise.errors import UnsupportedError
from shardwise.families.config import ConfigReader
from shardwise.speculation.block import block_heads
from shardwise.speculation.drafter import Drafter, Target
from shardwise.speculation.eagle import eagle3, usual_taps
from shardwise.speculation.head_config import HeadConfig, merged
from shardwise.speculation.heads import Heads, Layout
from shardwise.speculation.small_model import SmallModel

_Fields = Mapping[str, Any]
_Read = tuple[HeadConfig, tuple[_core.DraftSpec, Layout]]

_EAGLE_IDS = "eagle_aux_hidden_state_layer_ids"
_OF_HEADS = re.compile("assistant|dflash|draft|dspark|eagle|medusa|mtp|speculator", re.IGNORECASE)


def _refusal(name: str, value: object) -> UnsupportedError:
    return UnsupportedError(
        f"its config has {name}={value!r}, a kind of drafter that shardwise does not implement; "
        "use EAGLE-3, DFlash or DSpark heads with Llama's or Qwen3's layers, or a smaller model"
    )


def _original_eagle3(fields: _Fields, target: Target) -> _Read:
    """From EAGLE's authors, SpecForge and ModelOpt. Ids in eagle_config count outputs, and vLLM's beside it inputs."""
    config = HeadConfig(merged(fields, "eagle_config"))
    config.ignore((_EAGLE_IDS, "target_layer_ids"))
    if (fields.get("eagle_config") or {}).get(_EAGLE_IDS):
        taps = config.taps(_EAGLE_IDS, target, count_outputs=True)
    elif fields.get("target_layer_ids"):
        taps = config.taps("target_layer_ids", target, count_outputs=True)
    elif fields.get(_EAGLE_IDS):
        taps = config.taps(_EAGLE_IDS, target, count_outputs=False)
    else:
        taps = usual_taps(target)
    return config, eagle3(config, target, taps, head_norms=False)


def _speculators_config(fields: _Fields, defaults: _Fields) -> HeadConfig:
    flat = merged({name: fields[name] for name in fields.keys() - {"model_type"}}, "transformer_layer_config")
    rotary = flat.get("rope_parameters")
    if isinstance(rotary, Mapping) and "sliding_attention" in rotary:  # It then serves every layer.
        flat["rope_parameters"] = rotary["sliding_attention"]
    return HeadConfig(flat, {"model_type": "qwen3", "draft_vocab_size": 32000, **defaults})


def _speculators_eagle3(fields: _Fields, target: Target) -> _Read:
    config = _speculators_config(fields, {})
    if config.model_type not in ("llama", "qwen3"):
        raise _refusal("transformer_layer_config.model_type", config.model_type)
    taps = config.taps(_EAGLE_IDS, target, count_outputs=False) if config.get(_EAGLE_IDS) else usual_taps(target)
    return config, eagle3(config, target, taps, head_norms=config.model_type == "qwen3")


def _speculators_block(fields: _Fields, target: Target) -> _Read:
    of_dspark = {"markov_rank": 256, "sample_from_anchor": True} if fields["speculators_model_type"] == "dspark" else {}
    config = _speculators_config(fields, {"block_size": 8, **of_dspark})
    taps = config.taps("aux_hidden_state_layer_ids", target, count_outputs=False)
    return config, block_heads(config, target, taps, causal_windows=not config.flag("sliding_window_non_causal"))


def _z_lab_dflash(fields: _Fields, target: Target) -> _Read:
    config = HeadConfig(merged(fields, "dflash_config"), {"block_size": 16})
    taps = config.taps("target_layer_ids", target, count_outputs=True)
    return config, block_heads(config, target, taps, causal_windows=True)


def _deepspec_config(fields: _Fields, target: Target, defaults: _Fields) -> tuple[HeadConfig, list[int]]:
    """DeepSpec starts from a copy of the model's config, so it has fields that its own layers do not read."""
    config = HeadConfig(fields, defaults)
    config.ignore((*target.config.to_dict(), "step_loss_decay", "trim_loss_positions", "ttt_length"))
    return config, config.taps("target_layer_ids", target, count_outputs=True)


def _deepspec_eagle3(fields: _Fields, target: Target) -> _Read:
    config, taps = _deepspec_config(fields, target, {})
    for name in ("num_hidden_layers", "draft_num_hidden_layers"):  # Its later layers would read the embedding too.
        config.require(name, 1)
    return config, eagle3(config, target, taps, head_norms=True)


def _deepspec_dspark(fields: _Fields, target: Target) -> _Read:
    """Its DFlash is this without a Markov head."""
    config, taps = _deepspec_config(fields, target, {"sample_from_anchor": True})
    return config, block_heads(config, target, taps, causal_windows=False)


def _muse_glimmer_assistant(fields: _Fields, target: Target) -> _Read:
    """Its sliding_window is the greatest distance at which a key is seen, so a window holds one key more."""
    complete = make_config("muse_glimmer_assistant", dict(fields)).to_dict()
    config = HeadConfig(complete | {"sliding_window": complete["sliding_window"] + 1})
    taps = config.taps("target_layer_ids", target, count_outputs=True)
    return config, block_heads(config, target, taps, causal_windows=False)


_Publisher = Callable[[_Fields, Target], _Read]
_BY_SPECULATORS_TYPE: dict[str, _Publisher] = {
    "dflash": _speculators_block,
    "dspark": _speculators_block,
    "eagle3": _speculators_eagle3,
}
_BY_ARCHITECTURE: dict[str, _Publisher] = {
    "DFlashDraftModel": _z_lab_dflash,
    "Eagle3LlamaForCausalLM": _original_eagle3,
    "LlamaForCausalLMEagle3": _original_eagle3,
    "Qwen3DSparkModel": _deepspec_dspark,
    "Qwen3Eagle3Model": _deepspec_eagle3,
}


def _publisher(fields: _Fields) -> _Publisher | None:
    """None for a whole model."""
    if (kind := fields.get("speculators_model_type")) is not None:
        if str(kind) not in _BY_SPECULATORS_TYPE:
            raise _refusal("speculators_model_type", kind)
        return _BY_SPECULATORS_TYPE[kind]
    if fields.get("model_type") == "muse_glimmer_assistant":
        return _muse_glimmer_assistant
    listed = fields.get("architectures") or []
    if not isinstance(listed, list):
        raise ConfigReader.refusal("architectures", listed, "give a list of class names")
    if known := [name for name in map(str, listed) if name in _BY_ARCHITECTURE]:
        return _BY_ARCHITECTURE[known[0]]
    for name in ("architectures", "model_type"):
        if _OF_HEADS.search(str(fields.get(name))):
            raise _refusal(name, fields[name])
    if "medusa_num_heads" in fields:
        raise _refusal("medusa_num_heads", fields["medusa_num_heads"])
    if "dflash_config" in fields:
        return _z_lab_dflash
    return _original_eagle3 if "draft_vocab_size" in fields else None  # Its authors call it a LlamaForCausalLM.


def drafter_in(folder: ModelFolder, target: Target) -> Drafter:
    fields = folder.config_fields()
    if not (publisher := _publisher(fields)):
        return SmallModel(folder, target)
    config, (spec, layout) = publisher(fields, target)
    config.refuse_the_rest()
    return Heads(folder.name, spec, layout, folder, target)
