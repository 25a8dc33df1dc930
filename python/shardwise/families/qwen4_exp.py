"""The preview of Qwen4-MoE, for text, which differs only in its name."""

import dataclasses

from shardwise.families import qwen4_moe

FAMILY = dataclasses.replace(qwen4_moe.FAMILY, model_type="qwen4_exp_text")
