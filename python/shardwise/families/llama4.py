"""Llama 4, for text: rotary attention in chunks, full attention without, and experts whose inputs are weighed."""

from shardwise._core import AttentionSpec, ModelSpec, RotaryLayout, RotarySpec
from shardwise.families import experts, llama
from shardwise.families.blocks import changed, moe, sigmoid_router, temperature
from shardwise.families.config import ConfigReader
from shardwise.families.family import WRAPPER_PREFIXES, Family


def _attentions(config: ConfigReader, rotary: RotarySpec) -> list[AttentionSpec]:
    plain, norms = llama.grouped_attention(config, bias=config.attention_bias), config.use_qk_norm
    # The norm follows the rotation, and so undoes its gain.
    rotary = changed(rotary, layout=RotaryLayout.INTERLEAVED, gain=1 if norms else rotary.gain)
    rotated = changed(plain, rotary=rotary, head_norms=norms, head_norm_weights=not norms)
    tuned = temperature(config.number("attn_scale"), config.size("floor_scale"), lead=1)
    unrotated = changed(plain, temperature=tuned) if config.attn_temperature_tuning else plain
    chunk = config.count("attention_chunk_size")
    reaches = {"full_attention": {}, **({"chunked_attention": {"window": chunk, "chunked": True}} if chunk else {})}
    layers = zip(
        config.of_each_layer("no_rope_layers", (0, 1)), config.of_each_layer("layer_types", reaches), strict=True
    )
    return [changed(rotated if rotates else unrotated, **reaches[kind]) for rotates, kind in layers]


def _spec(config: ConfigReader) -> ModelSpec:
    rotary, context = llama.positions(config)
    expert = llama.gated_mlp(config)
    dense = changed(expert, width=config.size("intermediate_size_mlp"))
    sparse = moe(
        expert,
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        router=sigmoid_router(weighs_inputs=True),
        shared_width=expert.width,
    )
    attends = enumerate(_attentions(config, rotary))
    layers = [[attend, sparse if index in config.moe_layers else dense] for index, attend in attends]
    return llama.rms_model(config, context=context, layers=layers)


FAMILY = Family(
    model_type="llama4_text",
    spec=_spec,
    prefix="model.",
    modules={
        **llama.MODULES,
        **{role: f"layers.{{}}.feed_forward.{role}_proj" for role in ("gate", "up", "down")},
        **experts.stacked_or_apart("layers.{}.feed_forward.experts", transposed=True),
        **experts.shared_modules("feed_forward.shared_expert"),
        "router": "layers.{}.feed_forward.router",
    },
    # transformers has turned these into moe_layers and no_rope_layers.
    irrelevant=experts.IRRELEVANT | {"interleave_moe_layer_step", "no_rope_layer_interval"},
    other_prefixes=WRAPPER_PREFIXES,
    towers=("vision_model", "multi_modal_projector"),
)
