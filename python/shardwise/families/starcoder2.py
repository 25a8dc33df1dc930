"""StarCoder2: grouped key/value heads and a window, with layer norms and a plain MLP."""

from shardwise._core import ModelSpec
from shardwise.families import llama
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, make_spec, sliding_window, uniform_layers
from shardwise.families.positions import rope_parameters, whole_rotary


def _spec(config: ConfigReader) -> ModelSpec:
    fields = llama.sizes(config)
    return make_spec(
        layers=uniform_layers(config.size("num_hidden_layers"), fields["head_dim"], sliding_window(config)),
        activation=config.activation("hidden_act"),
        norm_epsilon=config.norm_epsilon,
        qkv_bias=config.use_bias,
        attention_out_bias=config.use_bias,
        mlp_bias=config.use_bias,
        **whole_rotary(fields["head_dim"], rope_parameters(config)),
        **fields,
    )


FAMILY = Family(
    model_type="starcoder2",
    spec=_spec,
    prefix="model.",
    modules=llama.MODULES | {"up": "layers.{}.mlp.c_fc", "down": "layers.{}.mlp.c_proj"},
    irrelevant=frozenset({"embedding_dropout", "residual_dropout"}),
)
