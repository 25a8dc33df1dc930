"""Gemma 3, for text: Gemma 2 with norms on queries and keys, and another rotary base in layers with a window."""

from shardwise._core import ModelSpec
from shardwise.families import gemma2, llama, qwen3
from shardwise.families.config import ConfigReader
from shardwise.families.family import WRAPPER_PREFIXES, Family
from shardwise.families.positions import local_rotary


def _spec(config: ConfigReader) -> ModelSpec:
    config.refuse_if_set("attn_logit_softcapping", "this family does not cap its scores")
    return gemma2.spec_with(config, local_rotary(llama.head_dim(config), config), head_norms=True)


FAMILY = Family(
    model_type="gemma3_text",
    spec=_spec,
    prefix="model.",
    modules=gemma2.MODULES | qwen3.HEAD_NORMS,
    irrelevant=frozenset({"_sliding_window_pattern"}),  # transformers has turned it into layer_types.
    other_prefixes=WRAPPER_PREFIXES,
    towers=("vision_tower", "multi_modal_projector"),
)
