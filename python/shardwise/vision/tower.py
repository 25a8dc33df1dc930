"""transformers' image processor and vision tower, in PyTorch."""

import contextlib
import copy
import tempfile
import threading
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._util import extras
from shardwise.checkpoints.tensors import TORCH_TYPE_NAMES, TYPES
from shardwise.errors import (
    CheckpointError,
    DeviceError,
    InputError,
    MissingExtraError,
    NonFiniteError,
    OutOfMemoryError,
    UnsupportedError,
)
from shardwise.vision.kinds import Inputs, Kind
from shardwise.vision.pictures import Picture
from shardwise.vision.weights import TowerWeights, key_of

_TORCH_TYPES = {ours: theirs.removeprefix("torch.") for theirs, ours in TORCH_TYPE_NAMES.items()}
_LARGE_PIXELS = 2**24  # Each takes about 13 bytes on its way, so larger images take turns.
_NEED = "an image"


def require_packages() -> Any:
    """Returns PyTorch."""
    torch = extras.require_torch(_NEED)
    extras.require("torchvision", "torchvision", "torch", _NEED)
    if (version := extras.from_transformers("__version__")).startswith("4."):
        raise MissingExtraError(f"{_NEED} needs transformers 5, and this is {version}; run pip install -U transformers")
    return torch


class Processor:
    """`files` are the model's small files, by name. Any number of threads may call it."""

    def __init__(self, kind: Kind, files: Mapping[str, bytes]) -> None:
        require_packages()
        self._options, self._for_large = kind.processor_options(), threading.Lock()
        with tempfile.TemporaryDirectory(prefix="shardwise-processor-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            try:
                processors = extras.from_transformers("AutoImageProcessor")
                self._processor = processors.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # transformers raises many kinds.
                reason = str(error).replace(folder, "the model's folder")
                raise CheckpointError(f"cannot load the image processor: {reason}; restore its files") from error

    def __call__(self, picture: Picture) -> Inputs:
        with self._for_large if picture.area > _LARGE_PIXELS else contextlib.nullcontext():
            return self._inputs(picture)

    def _inputs(self, picture: Picture) -> Inputs:
        pixels = picture.pixels()
        try:
            inputs: Inputs = self._processor(pixels, return_tensors="pt", **self._options)
        except (ValueError, RuntimeError, ArithmeticError) as error:
            raise InputError(
                f"the model's image processor rejects {picture.name}, of {pixels.width} x {pixels.height} pixels "
                f"({error}); crop or scale it"
            ) from error
        return inputs


def skeleton(kind: Kind) -> Any:
    """transformers' base model on the meta device, with only the tower's modules left."""
    torch, config = require_packages(), copy.deepcopy(kind.config)
    with torch.device("meta"):  # Any type but float32 would be PyTorch's default for all threads meanwhile.
        model = extras.from_transformers("AutoModel").from_config(config, dtype=torch.float32)
    for name in [name for name, _ in model.named_children() if name not in kind.modules]:
        delattr(model, name)
    return model.eval().requires_grad_(False)


class Tower:
    """It takes one image at a time, so an image's rows do not depend on any other. One thread at a time may call it."""

    def __init__(self, kind: Kind, weights: TowerWeights, device: str, dtype: str) -> None:
        self._torch = torch = require_packages()
        self._kind, self._device, self._dtype = kind, torch.device(device), getattr(torch, dtype)
        if device != "cpu" and not torch.cuda.is_available():
            raise MissingExtraError(f"{_NEED} needs a PyTorch that can use {device}; install its build for CUDA")
        self._stream = self._model = None
        with self._reporting("the vision tower", "load with images=True, which sets its memory aside"):
            self._stream = None if device == "cpu" else torch.cuda.Stream(self._device)
            with self._on_stream():
                self._model = self._filled(skeleton(kind), weights)

    def _filled(self, model: Any, weights: TowerWeights) -> Any:
        wanted = model.state_dict()
        for key, tensor in weights.tensors.items():
            if tensor.type_name not in TYPES and not key.endswith("position_ids"):
                raise UnsupportedError(f"{tensor} is quantised; use a checkpoint whose vision tower is not")
        self._compute_tables(model, model, "", wanted)
        state = {}
        for name, empty in wanted.items():
            if (found := weights.tensors.get(key_of(name))) is None:
                raise CheckpointError(f"the vision tower lacks {name}; use a checkpoint that has all of it")
            if found.shape != empty.shape:
                raise CheckpointError(
                    f"{found} has shape {list(found.shape)} where the config needs {list(empty.shape)}; "
                    "use the config that belongs to these weights"
                )
            bits = self._torch.from_numpy(weights.read(key_of(name)))
            state[name] = bits.view(getattr(self._torch, _TORCH_TYPES[found.type_name])).to(self._device, self._dtype)
        model.load_state_dict(state, assign=True)
        return model.to(self._device)

    def _compute_tables(self, module: Any, owner: Any, prefix: str, stored: Mapping[str, Any]) -> None:
        """Buffers that no checkpoint has, such as rotary frequencies. The nearest model around each fills it."""
        owner = module if hasattr(module, "_init_weights") else owner
        tables = {name: table for name, table in module.named_buffers(recurse=False) if prefix + name not in stored}
        for name, table in tables.items():
            setattr(module, name, self._torch.zeros_like(table, device="cpu"))
        if tables:
            owner._init_weights(module)
        for name, child in module.named_children():
            self._compute_tables(child, owner, f"{prefix}{name}.", stored)

    def __call__(self, name: str, inputs: Inputs) -> np.ndarray:
        """As [planes, tokens, hidden size] in float32."""
        with self._reporting(f"the vision tower's work on {name}", "scale the image down"), self._on_stream():
            rows = self._rows(inputs)
        if not np.isfinite(rows).all():
            raise NonFiniteError(f"the vision tower's result for {name} is not finite; use bfloat16 or float32")
        return rows

    def _rows(self, inputs: Inputs) -> np.ndarray:
        assert self._model is not None
        given = {name: self._torch.as_tensor(inputs[name]).to(self._device) for name in self._kind.inputs}
        output = self._model.get_image_features(**given, return_dict=True)
        planes = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        planes = [plane[0] if isinstance(plane, list | tuple) else plane for plane in planes]
        rows: np.ndarray = self._torch.stack([plane.flatten(end_dim=-2) for plane in planes]).cpu().float().numpy()
        return rows

    def close(self) -> None:
        self._model = None
        self._return_memory()

    def _return_memory(self) -> None:
        if self._stream is not None:
            self._torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        torch = self._torch
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(self._device.type, enabled=False))  # The caller may be a trainer.
            if self._stream is not None:
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    @contextlib.contextmanager
    def _reporting(self, what: str, advice: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError:
            raise
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            if not any(words in reason for words in ("out of memory", "ALLOC_FAILED", "can't allocate memory")):
                raise DeviceError(f"{what} failed on {self._device}: {reason}") from error
            traceback.clear_frames(error.__traceback__)  # They hold the tensors.
            self._return_memory()
            raise OutOfMemoryError(
                f"{self._device} has no room for {what}; {advice}, or lower kv_cache_bytes"
            ) from None
