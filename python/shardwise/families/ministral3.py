"""Ministral 3: Mistral whose queries grow with each multiple of the context that it was first trained on."""

import dataclasses

from shardwise._core import ModelSpec
from shardwise.families import llama, mistral
from shardwise.families.blocks import temperature
from shardwise.families.config import ConfigReader
from shardwise.families.positions import rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    (rotary, context), parameters = llama.positions(config), rope_parameters(config)
    growth = temperature(parameters.get("llama_4_scaling_beta", 0), parameters["original_max_position_embeddings"])
    layer = [mistral.windowed_attention(config, rotary=rotary, temperature=growth), llama.gated_mlp(config)]
    return llama.rms_model(config, context=context, layers=[layer] * config.size("num_hidden_layers"))


FAMILY = dataclasses.replace(mistral.FAMILY, model_type="ministral3", spec=_spec)
