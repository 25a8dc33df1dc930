"""Phi-1 and Phi-2: parallel blocks behind one norm, and partial rotary."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.blocks import make_spec, mlp, parallel
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family
from shardwise.families.positions import partial_rotary, rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = partial_rotary(llama.head_dim(config), rope_parameters(config))
    attend = llama.grouped_attention(config, bias=True, head_norms=config.qk_layernorm, rotary=rotary)
    feed = mlp(config.size("intermediate_size"), config.activation("hidden_act"), bias=True)
    return make_spec(
        context=context,
        layers=[[parallel(attend, feed, shares_norm=True)]] * config.size("num_hidden_layers"),
        norm_epsilon=config.layer_norm_eps,
        head_bias=True,
        **llama.sizes(config),
    )


MODULES = llama.MODULES | {
    "query_norm": "layers.{}.self_attn.q_layernorm",
    "key_norm": "layers.{}.self_attn.k_layernorm",
    "attention_out": "layers.{}.self_attn.dense",
    "up": "layers.{}.mlp.fc1",
    "down": "layers.{}.mlp.fc2",
    "final_norm": "final_layernorm",
}

FAMILY = Family("phi", _spec, "model.", MODULES)
