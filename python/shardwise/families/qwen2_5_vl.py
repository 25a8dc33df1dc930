"""Qwen2.5-VL, for text: Qwen2. Text has the same position on all three axes of its rotary."""

import dataclasses

from shardwise.families import qwen2
from shardwise.families.family import WRAPPER_PREFIXES

FAMILY = dataclasses.replace(
    qwen2.FAMILY,
    model_type="qwen2_5_vl_text",
    has_position_axes=True,
    other_prefixes=WRAPPER_PREFIXES,
    towers=("visual",),
)
