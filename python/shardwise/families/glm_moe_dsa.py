"""GLM-5: DeepSeek-V3.2 whose layers may share one choice of tokens."""

import dataclasses

from shardwise._core import ModelSpec, RotaryLayout
from shardwise.families import deepseek_v32
from shardwise.families.config import ConfigReader


def _spec(config: ConfigReader) -> ModelSpec:
    kinds = config.of_each_layer("indexer_types", ("full", "shared"))
    return deepseek_v32.spec_with(config, RotaryLayout.INTERLEAVED, [kind == "shared" for kind in kinds])


FAMILY = dataclasses.replace(deepseek_v32.FAMILY, model_type="glm_moe_dsa", spec=_spec)
