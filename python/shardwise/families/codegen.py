"""CodeGen: GPT-J with a fused matrix."""

import dataclasses

from shardwise.families import gptj
from shardwise.families.family import Fusion, Module

FAMILY = dataclasses.replace(
    gptj.FAMILY,
    model_type="codegen",
    modules={**gptj.FAMILY.modules, "qkv": Module("h.{}.attn.qkv_proj", fusion=Fusion.IN_QUARTERS)},
    irrelevant=frozenset({"n_ctx"}),
)
