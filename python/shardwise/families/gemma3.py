"""Gemma 3, for text: Gemma 2 with norms on queries and keys, and another rotary base in layers with a window."""

from shardwise._core import ModelSpec
from shardwise.families import gemma2, llama, qwen3
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family
from shardwise.families.positions import rope_parameters, whole_rotary


def _spec(config: ConfigReader) -> ModelSpec:
    config.refuse_if_set("attn_logit_softcapping", "this family does not cap its scores")
    local = rope_parameters(config, "sliding_attention")
    if local["rope_type"] not in ("default", "linear", "llama3"):
        raise config.refusal("rope_type", local["rope_type"], "layers with a window take default, linear or llama3")
    return gemma2.spec_with(config, whole_rotary(llama.head_dim(config), local).rotary, head_norms=True)


FAMILY = Family(
    model_type="gemma3_text",
    spec=_spec,
    prefix="model.",
    modules=gemma2.MODULES | qwen3.HEAD_NORMS,
    irrelevant=frozenset({"_sliding_window_pattern"}),  # transformers has turned it into layer_types.
    wrapper_prefixes=("model.language_model.", "language_model.model.", "language_model."),
    towers=("vision_tower", "multi_modal_projector"),
)
