"""GLM-4.5: grouped attention with partial rotary, and DeepSeek-V3's experts."""

from shardwise._core import ModelSpec
from shardwise.families import deepseek_v3, llama, qwen3
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family
from shardwise.families.positions import partial_rotary, rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = partial_rotary(llama.head_dim(config), rope_parameters(config))
    attend = llama.grouped_attention(
        config, qkv_bias=config.attention_bias, head_norms=config.use_qk_norm, rotary=rotary
    )
    feeds = deepseek_v3.feeds(config, deepseek_v3.sparse_layers(config))
    return llama.rms_model(config, context=context, layers=[[attend, feed] for feed in feeds])


FAMILY = Family(
    "glm4_moe", _spec, "model.", {**qwen3.FAMILY.modules, **deepseek_v3.EXPERTS}, deepseek_v3.FAMILY.irrelevant
)
