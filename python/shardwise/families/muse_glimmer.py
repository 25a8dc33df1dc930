"""Muse Glimmer, for text: Gemma's norms, more without weights, gated attention, and some layers without rotary."""

from shardwise._core import ModelSpec, RotarySpec
from shardwise.families import gemma2, llama
from shardwise.families.blocks import changed, layer_windows
from shardwise.families.config import ConfigReader
from shardwise.families.family import WRAPPER_PREFIXES, Family
from shardwise.families.positions import rope_parameters


def _spec(config: ConfigReader) -> ModelSpec:
    config.refuse_if_set("attention_bias", "the gate would need a bias too")
    rotary, context = llama.positions(config)
    scale = config.positive("qk_scale_factor", 1) * llama.head_dim(config) ** -0.5
    attend = llama.grouped_attention(config, scale=scale, head_norms=True, head_norm_weights=False, gated=True)
    feed = llama.gated_mlp(config, "hidden_activation")
    bases = config.of_each_layer("layer_rope_theta", (0, rope_parameters(config)["rope_theta"]))
    layers = [
        [changed(attend, window=window, rotary=rotary if base else RotarySpec()), feed]
        for window, base in zip(layer_windows(config), bases, strict=True)
    ]
    return llama.rms_model(
        config,
        context=context,
        layers=layers,
        norm_offset=1,
        offsets_final_norm=False,
        embedding_norm=True,
        embedding_norm_weight=False,
        output_norms=True,
        output_norm_epsilon=config.positive("post_norm_eps"),
        logit_scale=config.positive("output_multiplier", 1),
        logit_cap=config.positive("final_logit_softcapping"),
    )


FAMILY = Family(
    model_type="muse_glimmer_text",
    spec=_spec,
    prefix="model.",
    modules=gemma2.MODULES | {"attention_gate": "layers.{}.self_attn.gate_proj"},
    other_prefixes=WRAPPER_PREFIXES,
    towers=("vision_tower", "vision_adapter", "vision_projection"),
)
