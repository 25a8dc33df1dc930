"""Mistral: Llama with one window for all layers."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, make_spec, sliding_window, uniform_layers
from shardwise.families.positions import rope_parameters, whole_rotary


def _spec(config: ConfigReader) -> ModelSpec:
    config.refuse_if_set("layer_types", "this family has one window for all layers")
    fields = llama.blocks(config)
    layers = uniform_layers(config.size("num_hidden_layers"), fields["head_dim"], sliding_window(config))
    return make_spec(layers=layers, **whole_rotary(fields["head_dim"], rope_parameters(config)), **fields)


FAMILY = Family("mistral", _spec, "model.", llama.MODULES)
