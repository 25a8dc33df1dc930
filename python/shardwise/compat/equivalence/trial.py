"""Runs a miniature of the model through this process's PyTorch code and through the engine, and compares the two.

The engine has no room beside the live weights, and a meta model has none to run. A miniature has the live model's
classes and settings, costs the same for any model, and runs in float32, whose rounding hides nothing.
"""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from shardwise import _core, devices
from shardwise.checkpoints.tensors import StoredTensor
from shardwise.checkpoints.views import canonical_views, whole_tensors
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.equivalence.stock import build_stock

_IDS = [5, 60, 9, 33, 7, 21, 4, 48, 8, 6]
_VOCABULARY, _MLP, _HEADS, _HEAD_SIZE, _LAYERS = 64, 48, 4, 32, 2
_MLP_FIELDS = ("intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim")
_TOLERANCE = 1e-4  # Of the largest output. Another order of sums gives about 1e-6.


def _head_divisor(block: _core.AttentionSpec) -> int:
    """By which heads can shrink with a whole number of rotary pairs left. LongRoPE lists a factor for each pair."""
    divisor, pairs = 1, len(block.rotary.frequencies)
    while block.head_dim > _HEAD_SIZE * divisor and block.head_dim % (4 * divisor) == pairs % (2 * divisor) == 0:
        divisor *= 2
    return 1 if block.rotary.long_frequencies else divisor


def _small_config(given: Any, spec: _core.ModelSpec) -> Any:
    config, block = copy.deepcopy(given), spec.attentions[0]
    divisor = _head_divisor(block)
    experts = max((min(moe.experts, moe.top_k + 2) for moe in spec.moes), default=0)
    heads, layers = min(block.heads, _HEADS), min(len(spec.layers), _LAYERS)
    hidden = heads * block.head_dim // divisor
    kv_heads = heads if block.kv_heads == block.heads else min(block.kv_heads, 2 - heads % 2)
    sizes = {
        "head_dim": block.head_dim // divisor,
        "rotary_dim": 2 * len(block.rotary.frequencies) // divisor,
        "word_embed_proj_dim": hidden if spec.embedding == spec.hidden else hidden // 2,
        "pad_token_id": 1,
        **dict.fromkeys(("num_key_value_heads", "num_kv_heads"), kv_heads),
        **dict.fromkeys(("num_experts", "num_local_experts"), experts),
        **dict.fromkeys(_MLP_FIELDS, _MLP),
    }
    for name, value in vars(given).items():
        if name in sizes and isinstance(value, int):
            setattr(config, name, sizes[name])
        elif name.endswith(("layer_types", "attention_layers")) and value:  # A layer of each kind.
            setattr(config, name, [*dict.fromkeys(value), *value][:layers])
    config.hidden_size, config.num_attention_heads, config.num_hidden_layers = hidden, heads, layers
    config.vocab_size = _VOCABULARY
    config.output_attentions = config.use_cache = False
    # Other kernels need a GPU or fewer bits, and sdpa leaves out the cap on scores that the model was trained with.
    if config._attn_implementation != "sdpa" or block.score_cap:
        config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    return config


def _randomise(model: torch.nn.Module) -> None:
    """transformers' initial values are so small that they hide most differences."""
    generator, made = np.random.default_rng(0), {}
    for name, old in list(model.named_parameters(remove_duplicate=False)):
        if old not in made:
            values = generator.uniform(-1, 1, old.shape)
            values = values * (3 / min(old.shape[-2:])) ** 0.5 if old.ndim > 1 else values / 2 + name.endswith("weight")
            made[old] = torch.nn.Parameter(torch.from_numpy(values.astype(np.float32)))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[old])


def _engine_output(small: Anatomy) -> np.ndarray:
    stored = {
        name: StoredTensor(name, "the trial", _core.Storage.borrow(p.detach().numpy()), "F32", p.shape, p.stride())
        for name, p in small.parameters().items()
    }
    options = devices.engine_options(device="cpu", threads=1)
    options.devices.dtype = _core.DType.float32
    request = _core.RequestSpec()
    request.prompt = _IDS
    if small.is_causal:
        request.scored_positions = list(range(len(_IDS)))
    else:
        request.hidden_states = _core.HiddenStates.LAST
    if small.family.positions_follow_pad_id:
        request.position_ids = [small.model.config.pad_token_id + 1 + index for index in range(len(_IDS))]
    engine = _core.Engine(small.spec, whole_tensors(canonical_views(small.family, small.spec, stored)), options)
    try:
        result = engine.submit([request])[0].result()
    finally:
        engine.close()
    return np.array(result.logits if small.is_causal else result.hidden).reshape(len(_IDS), -1)


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """A script's autocast, or its matmul precision by way of oneDNN, would round the products."""
    had_onednn, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = had_onednn


class Miniature:
    def __init__(self, anatomy: Anatomy) -> None:
        models = transformers.MODEL_FOR_CAUSAL_LM_MAPPING if anatomy.is_causal else transformers.MODEL_MAPPING
        config = _small_config(anatomy.model.config, anatomy.spec)
        self._model = build_stock(models[transformers.CONFIG_MAPPING[config.model_type]], config, torch.float32)
        _randomise(self._model)

    def _run(self, ids: list[list[int]], **given: Any) -> np.ndarray:
        with _in_full_precision():
            return np.asarray(self._model(torch.tensor(ids), return_dict=True, **given)[0])

    def difference(self) -> str | None:
        ours, theirs = _engine_output(Anatomy(self._model)), self._run([_IDS])[0]
        error = _error(ours[:, : theirs.shape[1]], theirs)
        return None if error < _TOLERANCE else f"in a trial run, its code and the engine differ by {error:.1e}"

    def separates_packed_sequences(self) -> bool:
        """Whether a sequence ignores the one before it in its row. That depends on the family and on the release."""
        if "position_ids" not in inspect.signature(self._model.forward).parameters:
            return False
        half = len(_IDS) // 2
        positions = torch.arange(half, device="cpu").repeat(2, 2)
        one, other = self._run([_IDS, _IDS[half:] * 2], position_ids=positions)[:, half:]
        return _error(one, other) < _TOLERANCE


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / np.abs(expected).max())
