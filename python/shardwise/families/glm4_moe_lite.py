"""GLM-4.7-Flash: DeepSeek-V3 with a list of the layers that have experts."""

from shardwise._core import ModelSpec
from shardwise.families import deepseek_v3
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    return deepseek_v3.spec_with(config, deepseek_v3.listed_sparse_layers(config))


FAMILY = Family("glm4_moe_lite", _spec, "model.", deepseek_v3.MODULES, deepseek_v3.FAMILY.irrelevant)
