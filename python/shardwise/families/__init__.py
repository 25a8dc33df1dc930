"""The model families. Each is a short file of data: a config becomes a spec, and tensors get canonical names."""

from typing import Any

from shardwise import _core
from shardwise.errors import ConfigError
from shardwise.families import bloom, gpt2, gpt_neo, gpt_neox, gptj, llama, opt
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family

FAMILIES: dict[str, Family] = {
    module.FAMILY.model_type: module.FAMILY for module in (bloom, gpt2, gpt_neo, gpt_neox, gptj, llama, opt)
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(f"model type {model_type!r} is not supported; shardwise runs {', '.join(FAMILIES)}")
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
