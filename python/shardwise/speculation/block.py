"""DFlash and DSpark: Qwen3 layers that draft a block of tokens in one pass."""

from shardwise import _core
from shardwise.errors import ConfigError
from shardwise.families import llama, qwen3
from shardwise.families.blocks import changed
from shardwise.speculation.drafter import Target
from shardwise.speculation.head_config import RETRAIN, HeadConfig, layers_spec
from shardwise.speculation.heads import Layout

_LAYOUT = Layout(
    {
        **qwen3.FAMILY.modules,
        "fc": ("fc", "encoder.fc"),
        "state_norm": ("hidden_norm", "encoder.output_norm_enc"),
        "markov_tokens": "markov_head.markov_w1",
        "markov_head": "markov_head.markov_w2",
    },
    ignored=("confidence_head.", "t2d", "verifier_"),
)


def _mask_token(config: HeadConfig, target: Target) -> int:
    token, vocabulary = config.get("mask_token_id"), target.spec.vocabulary
    if type(token) is not int or not 0 <= token < vocabulary:
        raise ConfigError(f"its config has mask_token_id={token!r}, and the model has {vocabulary} tokens; {RETRAIN}")
    return token


def block_heads(
    config: HeadConfig, target: Target, taps: list[int], *, causal_windows: bool
) -> tuple[_core.DraftSpec, Layout]:
    """With `causal_windows`, a layer with a window is causal inside the block, unless the config has is_causal."""
    model = layers_spec(config, target, llama.positions(config), head_norms=True)
    spec = _core.DraftSpec()
    spec.kind, spec.taps = _core.DraftKind.BLOCK, taps
    spec.model = changed(
        model,
        embedding_scale=config.positive("input_embedding_scale", 1),
        logit_scale=config.positive("output_multiplier", 1),
        logit_cap=max(config.number("final_logit_softcapping"), 0),
    )
    spec.block, spec.mask_token = config.size("block_size"), _mask_token(config, target)
    spec.anchor_drafts = config.flag("sample_from_anchor")
    has_windows = [isinstance(first, _core.AttentionSpec) and first.window > 0 for first, _ in model.layers]
    spec.causal_layers = [config.flag("is_causal", causal_windows and has_window) for has_window in has_windows]
    spec.markov_rank = config.count("markov_rank")
    if spec.markov_rank:
        config.require("markov_head_type", "vanilla")
    # The engine chooses how many drafts to check by their acceptance, in place of the confidence head.
    config.ignore(("markov_head_type", "enable_confidence_head", "confidence_head_with_markov", "num_anchors"))
    return spec, _LAYOUT
