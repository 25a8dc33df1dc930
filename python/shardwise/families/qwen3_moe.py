"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from shardwise._core import ModelSpec
from shardwise.families import experts, llama, mistral, qwen3
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def spec_with(config: ConfigReader, *, normalizes: bool) -> ModelSpec:
    rotary, context = llama.positions(config)
    attend = mistral.windowed_attention(config, bias=config.attention_bias, head_norms=True, rotary=rotary)
    feeds = experts.at_steps(config, llama.gated_mlp(config), normalizes=normalizes)
    return llama.rms_model(config, context=context, layers=[[attend, feed] for feed in feeds])


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, normalizes=config.norm_topk_prob)


FAMILY = Family(
    model_type="qwen3_moe",
    spec=_spec,
    prefix="model.",
    modules={**qwen3.FAMILY.modules, **experts.modules()},
    irrelevant=experts.IRRELEVANT | {"use_sliding_window"},  # transformers has turned it into sliding_window.
)
