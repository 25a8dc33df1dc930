"""SmolLM3: Llama with some layers that have no rotary."""

from shardwise._core import ModelSpec, RotarySpec
from shardwise.families import llama
from shardwise.families.blocks import changed, layer_windows
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    attend, feed = (
        llama.grouped_attention(config, bias=config.attention_bias),
        llama.gated_mlp(config, bias=config.mlp_bias),
    )
    rotates = config.of_each_layer("no_rope_layers", (0, 1))  # In spite of the name, 1 means that it does.
    layers = [
        [changed(attend, window=window, rotary=rotary if flag else RotarySpec()), feed]
        for window, flag in zip(layer_windows(config), rotates, strict=True)
    ]
    return llama.rms_model(config, context=context, layers=layers)


# transformers has turned these into no_rope_layers and layer_types.
FAMILY = Family("smollm3", _spec, "model.", llama.MODULES, frozenset({"no_rope_layer_interval", "use_sliding_window"}))
