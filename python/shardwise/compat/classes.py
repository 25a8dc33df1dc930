"""Which of transformers' classes predicts tokens for a config."""

from typing import Any

import transformers

from shardwise.families.wrappers import WRAPPERS


def generating_class(config: Any) -> Any:
    """None for a text model that has a head only inside its wrapper."""
    kind = transformers.CONFIG_MAPPING[config.model_type]
    if config.model_type in WRAPPERS:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)


def build_decoder(config: Any, **options: Any) -> Any:
    """A text model that needs its wrapper gets one with the default tower."""
    if generating_class(config) is None:
        wrapper = transformers.CONFIG_MAPPING[config.model_type.removesuffix("_text")]
        config = wrapper(
            text_config=config.to_dict(), tie_word_embeddings=getattr(config, "tie_word_embeddings", False)
        )
    return generating_class(config)._from_config(config, **options)
