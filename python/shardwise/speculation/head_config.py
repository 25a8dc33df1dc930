"""Reads the config of heads, which transformers has no class for. A field that nothing reads is refused by name."""

import functools
import types
from collections.abc import Collection, Mapping
from typing import Any

from shardwise import _core
from shardwise._util.extras import from_transformers
from shardwise.errors import ConfigError
from shardwise.families import llama
from shardwise.families.blocks import changed, layer_windows, make_spec
from shardwise.families.config import IRRELEVANT_EVERYWHERE, ConfigReader
from shardwise.families.positions import Positions
from shardwise.speculation.drafter import Target

RETRAIN = "use heads that were trained for this model"

# They serve training or other libraries, or are read elsewhere. Heads never share their token table with their head.
_IRRELEVANT = """
    auto_map dtype embed_requires_grad finetuning_task pretraining_tp prefix quantization_config sep_token_id
    speculators_config speculators_model_type speculators_version target_model_name_or_path task_specific_params
    tie_word_embeddings tokenizer_class torch_dtype transformers_weights
"""
_LAYER_DEFAULTS = {"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6}


@functools.cache
def _irrelevant() -> frozenset[str]:
    general = (from_transformers(name)().to_dict() for name in ("PretrainedConfig", "GenerationConfig"))
    return IRRELEVANT_EVERYWHERE.union(_IRRELEVANT.split(), *general)


class HeadConfig(ConfigReader):
    def __init__(self, fields: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        self._fields = {**_LAYER_DEFAULTS, **(defaults or {}), **given}
        super().__init__(types.SimpleNamespace(**self._fields))

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.refusal(name, value, "give true or false")
        return value

    def taps(self, name: str, target: Target, *, count_outputs: bool) -> list[int]:
        """Indices into transformers' hidden_states. With `count_outputs`, id i is layer i's output, not its input."""
        ids, layers, shift = self.get(name), len(target.spec.layers), int(count_outputs)
        if not isinstance(ids, list) or not ids or any(type(each) is not int for each in ids):
            raise ConfigError(f"its config has {name}={ids!r}; give the model's layers that the heads were trained on")
        if not all(0 <= each + shift <= layers for each in ids):
            raise ConfigError(f"its config has {name}={ids}, and the model has {layers} layers; {RETRAIN}")
        return [each + shift for each in ids]

    def require_as_in_model(self, name: str, value: int) -> None:
        if self.get(name, value) != value:
            raise ConfigError(f"its config has {name}={self.get(name)!r}, and the model has {value}; {RETRAIN}")

    def ignore(self, names: Collection[str]) -> None:
        self._read.update(names)

    def refuse_the_rest(self) -> None:
        """A field that is false or empty switches nothing on."""
        self.require("use_rope", True)
        for name, value in self._fields.items():
            if value and name not in self._read and name not in _irrelevant() and not name.startswith("_"):
                raise self.refusal(name, value, "use heads without it, or remove it if it serves only training")


def merged(fields: Mapping[str, Any], section: str) -> dict[str, Any]:
    """The fields, with those of one section in the section's place."""
    inner = fields.get(section) or {}
    if not isinstance(inner, Mapping):
        raise ConfigReader.refusal(section, inner, "give an object")
    return {name: value for name, value in fields.items() if name != section} | dict(inner)


def _windows(config: HeadConfig) -> list[int]:
    count = config.size("num_hidden_layers")
    config.ignore(("max_window_layers", "sliding_window", "use_sliding_window"))
    if config.get("layer_types") is not None:
        return layer_windows(config)
    window = config.count("sliding_window") if config.flag("use_sliding_window") else 0
    return [window * (index >= config.count("max_window_layers")) for index in range(count)]


def layers_spec(config: HeadConfig, target: Target, positions: Positions, *, head_norms: bool) -> _core.ModelSpec:
    """Llama's layers, or with `head_norms` Qwen3's. They go on for as long a context as the model's."""
    for name in ("hidden_size", "target_hidden_size"):
        config.require_as_in_model(name, target.spec.hidden)
    config.require_as_in_model("vocab_size", target.spec.vocabulary)
    config.require_as_in_model("num_target_layers", len(target.spec.layers))
    vocabulary = config.size("draft_vocab_size", target.spec.vocabulary)
    if vocabulary > target.spec.vocabulary:
        raise ConfigError(
            f"its config has draft_vocab_size={vocabulary}, and the model has {target.spec.vocabulary}; {RETRAIN}"
        )
    attend = llama.grouped_attention(
        config, bias=config.flag("attention_bias"), head_norms=head_norms, rotary=positions.rotary
    )
    feed = llama.gated_mlp(config, bias=config.flag("mlp_bias"))
    return make_spec(
        vocabulary=vocabulary,
        hidden=config.size("hidden_size"),
        context=target.spec.context,
        layers=[[changed(attend, window=window), feed] for window in _windows(config)],
        norm=_core.NormKind.RMS,
        norm_epsilon=config.positive("rms_norm_eps"),
        norm_bias=False,
    )
