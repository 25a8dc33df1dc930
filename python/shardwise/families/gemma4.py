"""Gemma 4, for text: wider heads in full layers. It may have shared keys, experts, and a token table in each layer."""

from shardwise._core import AttentionSpec, LayerInputSpec, ModelSpec
from shardwise.families import experts, gemma2, llama, qwen3
from shardwise.families.blocks import Block, attention, changed, layer_windows, moe, router
from shardwise.families.config import ConfigReader
from shardwise.families.family import WRAPPER_PREFIXES, Axis, Family, Module, Modules, bare
from shardwise.families.positions import local_rotary, rope_parameters, whole_rotary


def _attention(config: ConfigReader, index: int, window: int) -> tuple[AttentionSpec, int]:
    """Also returns the context."""
    own = ConfigReader(config.per_layer_config[index])
    head_dim, kind = own.size("head_dim"), "sliding_attention" if window else "full_attention"
    rotary, context = whole_rotary(head_dim, rope_parameters(config, kind))
    return attention(
        config.size("num_attention_heads"),
        head_dim,
        kv_heads=own.size("num_key_value_heads"),
        bias=config.attention_bias,
        scale=1,
        window=window,
        rotary=local_rotary(head_dim, config) if window else rotary,
        head_norms=True,
        value_norm=True,
        values_from_keys=config.attention_k_eq_v and not window,
    ), context


def _feed(config: ConfigReader, *, shares_keys: bool) -> Block:
    dense = llama.gated_mlp(config, "hidden_activation")
    width = dense.width * (2 if config.use_double_wide_mlp and shares_keys else 1)
    if not config.get("enable_moe_block"):
        return changed(dense, width=width)
    return moe(
        changed(dense, width=config.size("moe_intermediate_size")),
        experts=config.size("num_experts"),
        top_k=config.size("top_k_experts"),
        normalizes=True,
        router=router(expert_scales=True),
        shared_width=width,
        norms_apart=True,
    )


def _layer_input(config: ConfigReader) -> list[Block]:
    if not (width := config.count("hidden_size_per_layer_input")):
        return []
    config.require("vocab_size_per_layer_input", config.size("vocab_size"))
    return [changed(LayerInputSpec(), width=width, activation=config.activation("hidden_activation"))]


def _spec(config: ConfigReader) -> ModelSpec:
    if config.get("use_bidirectional_attention") == "all":  # "vision" concerns only the tokens of images.
        raise config.refusal("use_bidirectional_attention", "all", "it runs this family causally")
    if config.get("per_layer_config") is None:
        raise config.refusal("per_layer_config", None, "update transformers, which then derives it")
    windows, shared = layer_windows(config), config.count("num_kv_shared_layers")
    sources = {window: index for index, window in enumerate(windows[: max(len(windows) - shared, 0)])}
    if sources.keys() != set(windows):
        raise config.refusal("num_kv_shared_layers", shared, "leave a layer of each kind before those that share")
    layers = []
    for index, window in enumerate(windows):
        distance = max(index - sources[window], 0)
        attend, context = _attention(config, index - distance, window)
        layers.append(
            [changed(attend, kv_distance=distance), _feed(config, shares_keys=distance > 0), *_layer_input(config)]
        )
    return llama.rms_model(
        config,
        context=context,
        layers=layers,
        output_norms=True,
        layer_scales=True,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_cap=config.positive("final_logit_softcapping"),
    )


MODULES: Modules = {
    **gemma2.MODULES,
    **qwen3.HEAD_NORMS,
    **experts.stacked_or_apart("layers.{}.experts"),
    **experts.shared_modules("mlp"),
    "scale": bare("layers.{}.layer_scalar"),
    "router": "layers.{}.router.proj",
    "router_norm": bare("layers.{}.router.scale"),
    "expert_scales": bare("layers.{}.router.per_expert_scale"),
    "shared_out_norm": "layers.{}.post_feedforward_layernorm_1",
    "experts_norm": "layers.{}.pre_feedforward_layernorm_2",
    "experts_out_norm": "layers.{}.post_feedforward_layernorm_2",
    "layer_tokens": Module("embed_tokens_per_layer", all_layers=Axis.INPUTS),
    "layer_projection": Module("per_layer_model_projection", all_layers=Axis.OUTPUTS),
    "layer_projection_norm": "per_layer_projection_norm",
    "layer_gate": "layers.{}.per_layer_input_gate",
    "layer_out": "layers.{}.per_layer_projection",
    "layer_out_norm": "layers.{}.post_per_layer_input_norm",
}

_VARYING = frozenset({"head_dim", "num_key_value_heads"})

FAMILY = Family(
    model_type="gemma4_text",
    spec=_spec,
    prefix="model.",
    modules=MODULES,
    # These are read for each layer, or only if the block that has them is on.
    irrelevant=_VARYING | {"moe_intermediate_size", "num_experts", "top_k_experts", "vocab_size_per_layer_input"},
    other_prefixes=WRAPPER_PREFIXES,
    towers=("vision_tower", "audio_tower", "embed_vision", "embed_audio"),
    leftovers=(".k_proj", ".v_proj", ".k_norm"),  # Of the layers that share keys.
    varying=_VARYING,
)
