"""The model families. Each is a short file of data: a config becomes a spec, and tensors get canonical names."""

import importlib
from typing import Any

from shardwise import _core
from shardwise.errors import ConfigError
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family
from shardwise.families.wrappers import WRAPPERS

_FILES = """
    bert bloom codegen distilbert falcon gemma2 gemma3 gpt2 gpt_bigcode gpt_neo gpt_neox gptj llama mistral mixtral mpt
    opt phi phi3 qwen2 qwen3 qwen3_moe roberta starcoder2
"""
_DEFINED = (importlib.import_module(f"{__name__}.{name}").FAMILY for name in _FILES.split())
FAMILIES: dict[str, Family] = {family.model_type: family for family in _DEFINED}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(sorted({*FAMILIES, *WRAPPERS} - {str(model_type)}))
        raise ConfigError(f"model type {model_type!r} is not supported; shardwise runs {known}")
    return FAMILIES[model_type]


def describe(config: Any) -> tuple[Family, _core.ModelSpec]:
    """Reads a transformers config. Every field is honoured, known to be irrelevant, or refused by name."""
    family = family_of(config.model_type)
    reader = ConfigReader(config)
    reader.refuse_general_extensions()
    spec = family.spec(reader)
    reader.refuse_unread(family.irrelevant)
    spec.validate()
    return family, spec
