"""StarCoder2: grouped key/value heads and a window, with layer norms and a plain MLP."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.blocks import make_spec, mlp, sliding_window
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    attend = llama.grouped_attention(config, bias=config.use_bias, window=sliding_window(config), rotary=rotary)
    feed = mlp(config.size("intermediate_size"), config.activation("hidden_act"), bias=config.use_bias)
    layers = [[attend, feed]] * config.size("num_hidden_layers")
    return make_spec(context=context, layers=layers, norm_epsilon=config.norm_epsilon, **llama.sizes(config))


FAMILY = Family(
    model_type="starcoder2",
    spec=_spec,
    prefix="model.",
    modules=llama.MODULES | {"up": "layers.{}.mlp.c_fc", "down": "layers.{}.mlp.c_proj"},
    irrelevant=frozenset({"embedding_dropout", "residual_dropout"}),
)
