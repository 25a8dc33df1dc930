"""The model families. Each is a short file of data: a config becomes a spec, and tensors get canonical names."""

import importlib
from collections.abc import Mapping
from typing import Any

from shardwise import _core
from shardwise._util.extras import from_transformers
from shardwise.errors import ConfigError
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family
from shardwise.families.wrappers import WRAPPERS

_FILES = """
    bert bloom codegen deepseek_v3 deepseek_v32 deepseek_v4 distilbert falcon gemma2 gemma3 gemma4 gemma4_unified
    glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite kimi_linear lfm2 lfm2_moe
    llama llama4 minimax_m2 ministral3 mistral mixtral mpt muse_glimmer nemotron_h olmo2 olmo3 opt phi phi3 qwen2
    qwen2_5_vl qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe
    roberta smollm3 starcoder2 xlm_roberta
"""
_DEFINED = (importlib.import_module(f"{__name__}.{name}").FAMILY for name in _FILES.split())
FAMILIES: dict[str, Family] = {family.model_type: family for family in _DEFINED}
ALIASES = {"kimi_k2": "deepseek_v3"}  # Types that publishers use, and transformers knows by another name.
MODEL_TYPES = sorted([*FAMILIES, *WRAPPERS, *ALIASES])


def _way_forward(model_type: object, fields: Mapping[str, Any]) -> str:
    inner = None if model_type == "kimi_k3" else fields.get("text_config")  # It is a kimi_linear only by name.
    if isinstance(inner, Mapping) and isinstance(text := inner.get("model_type"), str) and text in FAMILIES:
        return f"its text model is a {text}, so save that by itself with save_pretrained, and load the result"
    in_pytorch = "and pass it to init_inference, which runs and splits it inside PyTorch"
    if not isinstance(model_type, str):
        return "set model_type in config.json"
    if model_type == "mpnet":
        return "its attention adds relative position biases, which the engine lacks, so use sentence-transformers"
    if model_type in from_transformers("CONFIG_MAPPING"):
        return f"load it with transformers, {in_pytorch}"
    if fields.get("auto_map"):
        return f"load it with transformers and trust_remote_code=True, {in_pytorch}"
    return f"this transformers lacks it too, so load it with a release that has it, {in_pytorch}"


def family_of(model_type: object, fields: Mapping[str, Any] | None = None) -> Family:
    """The config's other `fields` only improve the advice for a type that has no family."""
    if not isinstance(model_type, str) or ALIASES.get(model_type, model_type) not in FAMILIES:
        raise ConfigError(
            f"model type {model_type!r} is not supported; {_way_forward(model_type, fields or {})}. "
            f"The engine runs {', '.join(MODEL_TYPES)}"
        )
    return FAMILIES[ALIASES.get(model_type, model_type)]


def describe(config: Any) -> tuple[Family, _core.ModelSpec]:
    """Reads a transformers config. Every field is honoured, known to be irrelevant, or refused by name."""
    family = family_of(config.model_type)
    reader = ConfigReader(config)
    reader.refuse_general_extensions(family.varying)
    spec = family.spec(reader)
    reader.refuse_unread(family.irrelevant)
    spec.validate()
    return family, spec
