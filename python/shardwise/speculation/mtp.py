"""The multi-token prediction heads inside a checkpoint. Only their first layer is used, as often as it takes."""

import dataclasses

from shardwise import _core
from shardwise.checkpoints.unused import MAX_PREDICTION_LAYERS
from shardwise.errors import ConfigError, UnsupportedError
from shardwise.families import qwen4
from shardwise.families.blocks import changed
from shardwise.families.config import ConfigReader
from shardwise.families.family import Family, Module
from shardwise.speculation.drafter import Target
from shardwise.speculation.heads import Heads, Layout

_ADVICE = 'use "lookup", or name a drafter'
_ATTENTION = _core.AttentionSpec | _core.LatentAttentionSpec


def _layer_modules(family: Family, layer: str) -> dict[str, tuple[Module, ...]]:
    """The family's modules of a layer, under the name `layer`. What is left to fill in is an expert's number."""

    def moved(module: Module) -> Module:
        return dataclasses.replace(module, name=layer + module.name.removeprefix("layers.{}.").replace("{}", "{1}"))

    listed = {role: family.alternatives(role) for role in family.modules}
    return {role: tuple(moved(m) for m in each if m.name.startswith("layers.{}.")) for role, each in listed.items()}


def _beside_the_layers(target: Target) -> Layout:
    """As Qwen keeps them."""
    own = {
        "fc": "mtp.fc",
        "token_norm": "mtp.pre_fc_norm_embedding",
        "state_norm": "mtp.pre_fc_norm_hidden",
        "final_norm": "mtp.norm",
    }
    later = tuple(f"mtp.layers.{index}." for index in range(1, MAX_PREDICTION_LAYERS))
    return Layout({**_layer_modules(target.family, "mtp.layers.0."), **own}, later, "mtp.", target.family.prefixes)


def _on_streams(target: Target) -> Layout:
    """Qwen4's project the token and each stream apart, and end in a mixer."""
    usual = _beside_the_layers(target)
    own = {"token_projection": "mtp.fc_embedding", "state_projection": "mtp.fc_hidden"}
    mixer = qwen4.mixer_modules("final", "mtp.hyper_connection_mixer")
    return dataclasses.replace(usual, modules={**usual.modules, **own, **mixer})


def _after_the_last_layer(target: Target) -> Layout:
    """As DeepSeek and GLM keep them, with copies of the token table and the head."""
    layer = f"layers.{len(target.spec.layers)}."
    names = {"fc": "eh_proj", "token_norm": "enorm", "state_norm": "hnorm", "final_norm": "shared_head.norm"}
    own = {role: layer + name for role, name in names.items()}
    copies = (f"{layer}embed_tokens.", f"{layer}shared_head.head.")
    return Layout({**_layer_modules(target.family, layer), **own}, copies, layer, target.family.prefixes)


_LAYOUTS = {
    "deepseek_v3": _after_the_last_layer,
    "deepseek_v32": _after_the_last_layer,
    "glm4_moe": _after_the_last_layer,
    "glm4_moe_lite": _after_the_last_layer,
    "glm_moe_dsa": _after_the_last_layer,
    "qwen3_5_moe_text": _beside_the_layers,
    "qwen3_5_text": _beside_the_layers,
    "qwen3_next": _beside_the_layers,
    "qwen4_exp_text": _on_streams,
    "qwen4_moe_text": _on_streams,
    "qwen4_text": _on_streams,
}


def mtp_spec(target: _core.ModelSpec) -> _core.DraftSpec:
    """One layer like the model's own: with attention even if most are recurrent, and with experts if any has them."""
    layers = [layer[-2:] for layer in target.layers]
    mixers = [mixer for mixer, _ in layers if isinstance(mixer, _ATTENTION) and not mixer.indexer.reuses_choice]
    feed = next((feed for _, feed in reversed(layers) if isinstance(feed, _core.MoeSpec)), layers[-1][1])
    if not mixers:
        raise ConfigError(f"the model has no layer of attention, so it can have no prediction heads; {_ADVICE}")
    spec = _core.DraftSpec()
    spec.kind, spec.taps, spec.norms_state = _core.DraftKind.MTP, [len(layers)], True
    spec.model = changed(target, layers=[[mixers[-1], feed]], tied_head=False, formats={})
    spec.own_tokens = spec.own_head = False
    return spec


def prediction_heads(target: Target) -> Heads:
    """Raises if the checkpoint is known to have none. No weights are downloaded for that."""
    model_type, folder = target.family.model_type, target.folder
    if model_type not in _LAYOUTS:
        raise UnsupportedError(
            f"shardwise knows no prediction heads of {model_type} models, only those of Qwen3.5, Qwen3-Next, "
            f"Qwen4, DeepSeek-V3 and V3.2, GLM-4 MoE and GLM-5; {_ADVICE}"
        )
    if folder is None:
        raise ConfigError(
            "transformers does not load prediction heads, and the model's own files are not at hand; "
            f"pass its folder or hub name as checkpoint=, or {_ADVICE}"
        )
    if folder.is_sharded:
        raise ConfigError(
            f"{folder.name} is a pre-sharded folder, which keeps no prediction heads; load the original, or {_ADVICE}"
        )
    config = ConfigReader(target.config)
    for name in ("mtp_use_dedicated_embeddings", "mtp_hidden_states_first"):
        config.refuse_if_set(name, _ADVICE)
    layout, names = _LAYOUTS[model_type](target), folder.tensor_names()
    if names is not None and not any(target.family.bare_name(name).startswith(layout.inside) for name in names):
        raise ConfigError(
            f"{folder.name} has no prediction heads, since none of its tensors is named {layout.inside}*; "
            f"use a checkpoint that has kept them, or {_ADVICE}"
        )
    return Heads("its prediction heads", mtp_spec(target.spec), layout, folder, target)
