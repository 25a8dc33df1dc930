"""EAGLE-3: a layer that reads a token's embedding beside the model's hidden states, and drafts a token a pass."""

from shardwise import _core
from shardwise.errors import ConfigError
from shardwise.families import llama, qwen3
from shardwise.families.blocks import changed
from shardwise.families.family import Module, bare
from shardwise.families.positions import partial_rotary, rope_parameters
from shardwise.speculation.drafter import Target
from shardwise.speculation.head_config import RETRAIN, HeadConfig, layers_spec
from shardwise.speculation.heads import Layout

# ModelOpt's switches, with the values that make EAGLE-3.
_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
}


def usual_taps(target: Target) -> list[int]:
    """For a config that names no layers."""
    layers = len(target.spec.layers)
    if layers < 3:
        raise ConfigError(f"it reads the inputs of layers 2, L/2 and L-3, and the model has {layers} layers; {RETRAIN}")
    return [2, layers // 2, layers - 3]


def _tap_norm(config: HeadConfig) -> _core.TapNorm:
    if config.flag("norm_before_fc"):
        config.refuse_if_set("fc_norm", "it contradicts norm_before_fc, so set only one of them")
        return _core.TapNorm.JOINT
    return _core.TapNorm.EACH if config.flag("fc_norm") else _core.TapNorm.NONE


def _layout(spec: _core.DraftSpec) -> Layout:
    """A lone layer may be called midlayer. In the first layer, input_layernorm is for the token's embedding."""
    usual = llama.MODULES | qwen3.HEAD_NORMS | {"token_norm": "layers.0.input_layernorm"}
    modules: dict[str, str | Module | tuple[str | Module, ...]] = {**usual, "fc": "fc", "tap_norm": "input_norm"}
    modules |= {f"tap_norms.{index}": bare(f"fc_norm.{index}.weight") for index in range(len(spec.taps))}
    if len(spec.model.layers) == 1:
        inside = {role: name for role, name in usual.items() if name.startswith("layers.")}
        modules |= {role: (name, "midlayer." + name.split(".", 2)[2]) for role, name in inside.items()}
    first_norm = {"layers.0.attention_norm.weight": ["layers.0.hidden_norm.weight", "midlayer.hidden_norm.weight"]}
    return Layout(modules, ignored=("t2d", "verifier_"), exceptions=first_norm)


def eagle3(config: HeadConfig, target: Target, taps: list[int], *, head_norms: bool) -> tuple[_core.DraftSpec, Layout]:
    for name, value in _FIXED.items():
        config.require(name, value)
    config.ignore(("has_lm_head", "parallel_draft_heads_num_layers"))  # The tensors say if there is a head.
    config.require("num_aux_hidden_states", len(taps))
    positions = partial_rotary(llama.head_dim(config), rope_parameters(config))
    model = layers_spec(config, target, positions, head_norms=head_norms)
    spec = _core.DraftSpec()
    spec.kind, spec.taps, spec.tap_norm = _core.DraftKind.EAGLE, taps, _tap_norm(config)
    spec.model = changed(model, logit_scale=config.positive("logit_scale", 1))
    spec.norms_residual, spec.norms_state = config.flag("norm_before_residual"), config.flag("norm_output")
    return spec, _layout(spec)
