"""Tiny models with a vision tower before the decoder of a case."""

import copy

import transformers

from cases import fields_of
from reference import randomised, require_type

_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_PATCHES = {"image_size": 4, "patch_size": 2}
_QWEN = {
    "vision_config": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "depth": 1,
        "num_heads": 1,
        "out_hidden_size": 48,
        "patch_size": 2,
    }
}
_DEEP = {"vision_config": _QWEN["vision_config"] | {"deepstack_visual_indexes": [0]}}
_PROJECTED = {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
_GEMMA_4 = {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
_UNIFIED = {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8}

# The wrapper's type, its decoder's case, and its other fields.
WRAPPED = {
    # The decoder has a cap on its logits, which this wrapper's head does not apply.
    "gemma3": ("gemma3", "gemma3_text", {"vision_config": _TOWER | _PATCHES, "mm_tokens_per_image": 1}),
    "gemma4": ("gemma4", "gemma4", {"vision_config": _TOWER | _GEMMA_4}),
    "gemma4_unified": ("gemma4_unified", "gemma4_unified", {"vision_config": _UNIFIED}),
    "kimi_k25": (
        "kimi_k25",
        "deepseek_v3",
        {"vision_config": _TOWER, "projection_hidden_size": 8, "tie_word_embeddings": False},
    ),
    "llama4": ("llama4", "llama4", {"vision_config": _TOWER | _PATCHES | _PROJECTED}),
    "mistral3": ("mistral3", "mistral", {"vision_config": _TOWER | _PATCHES}),
    "mistral3-ministral3": (
        "mistral3",
        "ministral3",
        {"vision_config": _TOWER | _PATCHES, "tie_word_embeddings": False},
    ),
    "muse_glimmer": (
        "muse_glimmer",
        "muse_glimmer",
        {"vision_config": _TOWER, "out_hidden_size": 32, "projector_hidden_size": 8},
    ),
    "qwen2_5_vl": ("qwen2_5_vl", "qwen2_5_vl", _QWEN),
    "qwen3_5": ("qwen3_5", "qwen3_5", _QWEN | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe", _QWEN),
    "qwen3_vl": ("qwen3_vl", "qwen3_vl", _DEEP | {"tie_word_embeddings": True}),
    "qwen3_vl_moe": ("qwen3_vl_moe", "qwen3_vl_moe", _DEEP),
    "qwen4": ("qwen4", "qwen4", _QWEN),
    "qwen4_exp": ("qwen4_exp", "qwen4_exp", _QWEN),
    "qwen4_moe": ("qwen4_moe", "qwen4_moe", _QWEN),
}


def build_wrapper(name):
    model_type, case, fields = WRAPPED[name]
    text_type, text = fields_of(case)
    for each in (model_type, text_type):
        require_type(each)
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(fields | {"text_config": text | {"model_type": text_type}})
    )
    return randomised(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
