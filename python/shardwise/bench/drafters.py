"""What drafts in a benchmark: a real drafter, or the shape of a published one with random weights."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardwise import _core
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.checkpoints.views import Tensors
from shardwise.families import describe
from shardwise.speculation import Speculator, Target, mtp_spec
from shardwise.speculation.block import block_heads
from shardwise.speculation.eagle import eagle3, usual_taps
from shardwise.speculation.head_config import HeadConfig

_HEAD_DIM = 128
_EAGLE_VOCABULARY = 32000
_BLOCK_LAYERS = 5


def _layers(target: Target, count: int, mlp_ratio: float, **fields: Any) -> HeadConfig:
    hidden = target.spec.hidden
    heads = max(hidden // _HEAD_DIM, 1)
    sizes = {
        "num_hidden_layers": count,
        "hidden_size": hidden,
        "intermediate_size": int(mlp_ratio * hidden),
        "head_dim": _HEAD_DIM,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if heads % 4 else heads // 4,
        "rope_theta": 500000.0,
    }
    return HeadConfig(sizes | fields)


def _eagle3(target: Target) -> _core.DraftSpec:
    """For Llama 3.1 8B, the sizes that EAGLE's authors publish."""
    rows = min(_EAGLE_VOCABULARY, target.spec.vocabulary)
    spec, _ = eagle3(_layers(target, 1, 3.5, draft_vocab_size=rows), target, usual_taps(target), head_norms=False)
    spec.own_head, spec.token_ids = True, list(range(rows))
    return spec


def _block(target: Target, **fields: Any) -> _core.DraftSpec:
    """For Llama 3.1 8B, the sizes that z-lab publishes, except for the block's."""
    first, _, last = usual_taps(target)
    taps = [round(first + (last + 1 - first) * index / (_BLOCK_LAYERS - 1)) for index in range(_BLOCK_LAYERS)]
    config = _layers(target, _BLOCK_LAYERS, 3, mask_token_id=0, **fields)
    return block_heads(config, target, taps, causal_windows=False)[0]


HEAD_SHAPES: dict[str, Callable[[Target], _core.DraftSpec]] = {
    "eagle3": _eagle3,
    "dflash": lambda target: _block(target, block_size=8),
    "dflash-16": lambda target: _block(target, block_size=16),
    "dspark": lambda target: _block(target, block_size=7, sample_from_anchor=True, markov_rank=256),
}


def _whole_model(shape: str) -> _core.DraftSpec:
    spec = _core.DraftSpec()
    spec.kind, spec.model = _core.DraftKind.MODEL, describe(make_config(*SHAPES[shape]))[1]
    return spec


@dataclass(frozen=True)
class Drafting:
    """`value` is one of `load`'s for `speculate`, of HEAD_SHAPES or of SHAPES.

    "mtp" has random weights if the target has no folder.
    """

    value: str
    target: Target
    token: str | None = None

    def _random_spec(self, target: Target) -> _core.DraftSpec | None:
        if self.value in HEAD_SHAPES:
            spec = HEAD_SHAPES[self.value](target)
        elif self.value in SHAPES:
            spec = _whole_model(self.value)
        elif self.value == "mtp" and target.folder is None:
            spec = mtp_spec(target.spec)
        else:
            return None
        model = spec.model
        model.quantization = target.quantize
        spec.model = model
        spec.validate(target.spec)
        return spec

    def check(self) -> None:
        """Refuses a drafter that does not fit, before any weights are read."""
        if self._random_spec(self.target) is None:
            Speculator(self.value, self.target, self.token)

    def attach(self, options: _core.EngineOptions, spec: _core.ModelSpec, tensors: Tensors) -> tuple[Tensors, str]:
        """Sets `options`, which must have their type. Returns `tensors` with the drafter's, and words for a summary."""
        target = dataclasses.replace(self.target, spec=spec, quantize=spec.quantization)
        if (drafter := self._random_spec(target)) is None:
            speculator = Speculator(self.value, target, self.token)
            return tensors | speculator.finish(options, tensors), speculator.summary
        options.speculation.drafter = drafter
        own = random_tensors(drafter.model, options.devices.dtype, drafter.required_tensors(spec))
        return tensors | own, f"; drafts from random weights in the shape of {self.value}"
