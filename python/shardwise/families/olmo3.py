"""OLMo 3: OLMo 2 with windows in most layers, which have rotary settings of their own."""

import dataclasses

from shardwise._core import ModelSpec
from shardwise.families import llama, olmo2
from shardwise.families.blocks import layer_windows
from shardwise.families.config import ConfigReader
from shardwise.families.positions import local_rotary


def _spec(config: ConfigReader) -> ModelSpec:
    local = local_rotary(llama.head_dim(config), config)
    return olmo2.spec_with(
        config, [{"window": size, "rotary": local} if size else {} for size in layer_windows(config)]
    )


FAMILY = dataclasses.replace(olmo2.FAMILY, model_type="olmo3", spec=_spec)
