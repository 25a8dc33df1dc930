"""Models that put a vision tower before a family's decoder. For text they are that decoder, and no tower is read."""

import copy
from typing import Any

from shardwise.families.config import ConfigReader

WRAPPERS = ("gemma3",)


def text_config(config: Any) -> Any:
    """The config of a decoder that gives the wrapper's logits for text. Any other config is its own."""
    if config.model_type not in WRAPPERS:
        return config
    ConfigReader(config).refuse_general_extensions()
    text = copy.deepcopy(config.text_config)
    text.dtype = config.dtype or text.dtype
    # The head is the wrapper's own, and does not cap its logits.
    text.tie_word_embeddings = bool(config.tie_word_embeddings)
    text.final_logit_softcapping = None
    return text
