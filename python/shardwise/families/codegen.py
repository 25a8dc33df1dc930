"""CodeGen: GPT-J with a fused matrix."""

import dataclasses

from shardwise.families import gptj
from shardwise.families.family import Fusion, fused

FAMILY = dataclasses.replace(
    gptj.FAMILY,
    model_type="codegen",
    modules={**gptj.FAMILY.modules, **fused("h.{}.attn.qkv_proj", ("query", "value", "key"), Fusion.IN_QUARTERS)},
    irrelevant=frozenset({"n_ctx"}),
)
