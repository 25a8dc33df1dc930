"""Mixtral: Mistral with experts."""

from shardwise._core import ModelSpec
from shardwise.families import experts, llama, mistral
from shardwise.families.blocks import moe
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    counts = {"experts": config.size("num_local_experts"), "top_k": config.size("num_experts_per_tok")}
    layer = [mistral.windowed_attention(config, rotary=rotary), moe(llama.gated_mlp(config), normalizes=True, **counts)]
    return llama.rms_model(config, context=context, layers=[layer] * config.size("num_hidden_layers"))


MODULES = {
    **llama.MODULES,
    **experts.modules("block_sparse_moe", ("w1", "w3", "w2"), live="mlp"),
    "router": ("layers.{}.block_sparse_moe.gate", "layers.{}.mlp.gate"),
}

FAMILY = Family("mixtral", _spec, "model.", MODULES, experts.IRRELEVANT)
