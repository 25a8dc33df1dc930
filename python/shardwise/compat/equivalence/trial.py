"""Runs a miniature of the model through this process's PyTorch code and through the engine, and compares the two.

The engine has no room beside the live weights, and a meta model has none to run. A miniature has the live model's
classes and settings, costs the same for any model, and runs in float32, whose rounding hides nothing.
"""

import contextlib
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
from shardwise.compat.classes import generating_class
from shardwise.compat.equivalence.shrinking import small_config
from shardwise.compat.equivalence.stock import build_stock

_IDS = [5, 60, 9, 33, 7, 21, 4, 48, 8, 6]
_FACTORS = ("weight", "scale", "scalar")  # The ends of the names of vectors that multiply.
_TOLERANCE = 1e-4  # Of the largest output. Another order of sums gives about 1e-6.


def _randomise(small: Anatomy) -> None:
    """transformers' initial values are so small that they hide most differences."""
    generator, made = np.random.default_rng(0), {}
    for name, old in (dict(small.model.named_parameters(remove_duplicate=False)) | small.parameters()).items():
        if small.family.is_in_tower(name):
            continue
        if not old.is_floating_point():  # A table of experts.
            made[old] = torch.arange(old.numel(), device="cpu").view(old.shape) % small.spec.moes[0].experts
        elif old not in made:
            values = generator.uniform(-1, 1, old.shape)
            values = (
                values * (3 / min((size for size in old.shape[-2:] if size > 1), default=1)) ** 0.5
                if old.ndim > 1
                else values / 2 + name.endswith(_FACTORS)
            )
            tensor = torch.from_numpy(values.astype(np.float32))
            made[old] = torch.nn.Parameter(tensor) if isinstance(old, torch.nn.Parameter) else tensor
        owner, _, attribute = name.rpartition(".")
        setattr(small.model.get_submodule(owner), attribute, made[old])


def _engine_output(small: Anatomy) -> np.ndarray:
    values = {name: p.detach().float() for name, p in small.parameters().items() if not small.family.is_in_tower(name)}
    stored = {
        name: StoredTensor(name, "the trial", _core.Storage.borrow(p.numpy()), "F32", p.shape, p.stride())
        for name, p in values.items()
    }
    if small.is_causal:  # Releases of transformers differ in which config ties a wrapper's head.
        small.spec.tied_head = small.model.get_output_embeddings().weight is small.embedding.weight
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
        config = small_config(anatomy)
        body = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config.model_type]]
        self._model = build_stock(generating_class(config) if anatomy.is_causal else body, config, torch.float32)
        _randomise(Anatomy(self._model))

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
