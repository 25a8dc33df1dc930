"""Phi-1 and Phi-2: parallel blocks behind one norm, and partial rotary."""

from shardwise._core import BlockLayout, ModelSpec
from shardwise.families import llama
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, make_spec, uniform_layers
from shardwise.families.positions import partial_rotary, rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    fields = llama.sizes(config)
    return make_spec(
        layers=uniform_layers(config.size("num_hidden_layers"), fields["head_dim"]),
        block=BlockLayout.PARALLEL_SHARED_NORM,
        activation=config.activation("hidden_act"),
        norm_epsilon=config.layer_norm_eps,
        head_norms=config.qk_layernorm,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        head_bias=True,
        **partial_rotary(fields["head_dim"], rope_parameters(config)),
        **fields,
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
