"""LFM2: gated short convolutions in most layers, and attention in the others."""

from shardwise._core import Activation, ModelSpec, ShortConvSpec
from shardwise.families import llama
from shardwise.families.blocks import Block, changed, mlp
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Module, Modules, fused


def spec_with(config: ConfigReader, feeds: list[Block]) -> ModelSpec:
    rotary, context = llama.positions(config)
    mixers = {
        "full_attention": llama.grouped_attention(config, head_norms=True, rotary=rotary),
        "conv": changed(ShortConvSpec(), taps=config.size("conv_L_cache"), bias=config.conv_bias),
    }
    kinds = config.of_each_layer("layer_types", mixers)
    layers = [[mixers[kind], feed] for kind, feed in zip(kinds, feeds, strict=True)]
    return llama.rms_model(config, "norm_eps", context=context, layers=layers)


def _width(config: ConfigReader) -> int:
    stated, multiple = config.size("intermediate_size"), config.size("block_multiple_of")
    multiplier = config.positive("block_ffn_dim_multiplier")
    if not config.block_auto_adjust_ff_dim:
        return stated
    width = 2 * stated // 3
    return -(-int(width * multiplier) // multiple) * multiple if multiplier else width


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, [mlp(_width(config), Activation.SILU, gated=True)] * config.size("num_hidden_layers"))


MODULES: Modules = {
    **llama.MODULES,
    "attention_norm": "layers.{}.operator_norm",
    "query_norm": "layers.{}.self_attn.q_layernorm",
    "key_norm": "layers.{}.self_attn.k_layernorm",
    "attention_out": "layers.{}.self_attn.out_proj",
    **fused("layers.{}.conv.in_proj", ("conv_in_gate", "conv_out_gate", "conv_in")),
    "conv": Module("layers.{}.conv.conv", is_depthwise=True),
    "conv_out": "layers.{}.conv.out_proj",
    "mlp_norm": "layers.{}.ffn_norm",
    "gate": "layers.{}.feed_forward.w1",
    "up": "layers.{}.feed_forward.w3",
    "down": "layers.{}.feed_forward.w2",
    "final_norm": "embedding_norm",
}

# transformers has turned full_attn_idxs into layer_types.
FAMILY = Family("lfm2", _spec, "model.", MODULES, frozenset({"full_attn_idxs"}))
