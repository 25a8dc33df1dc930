"""Models that put a vision tower before a family's decoder. For text they are that decoder, and no tower is read.

`vision/kinds.py` lists those that take images.
"""

import copy
from typing import Any

from shardwise.families.config import ConfigReader

WRAPPERS = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "kimi_k25",
    "llama4",
    "mistral3",
    "muse_glimmer",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen4",
    "qwen4_exp",
    "qwen4_moe",
)
_WITH_THE_DECODERS_HEAD = ("llama4",)  # The others have a head of their own, and their config says if it is tied.
_UNCAPPED = ("gemma3",)  # Their head ignores the decoder's cap on the logits.


def text_config(config: Any) -> Any:
    """The config of a decoder that gives the wrapper's logits for text. Any other config is its own."""
    if config.model_type not in WRAPPERS:
        return config
    ConfigReader(config).refuse_general_extensions()
    text = copy.deepcopy(config.text_config)
    text.dtype = config.dtype or text.dtype
    if config.model_type not in _WITH_THE_DECODERS_HEAD and hasattr(config, "tie_word_embeddings"):
        text.tie_word_embeddings = bool(config.tie_word_embeddings)
    if config.model_type in _UNCAPPED:
        text.final_logit_softcapping = None
    return text
