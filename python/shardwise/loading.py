"""From a model's name to a running engine."""

import os
from collections.abc import Sequence
from typing import Any

from shardwise import _core, devices
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.views import canonical_tensors
from shardwise.families import describe
from shardwise.generation import read_defaults
from shardwise.model import Model
from shardwise.text import Tokenizer


def load(
    model: str | os.PathLike[str],
    *,
    tp: int | None = None,
    device: str | Sequence[str] | None = None,
    dtype: Any = None,
    threads: int | None = None,
    kv_cache_bytes: int | None = None,
    timeout: float = 600,
    revision: str | None = None,
) -> Model:
    """Loads a model and splits it across ranks, each of which reads only its own slice.

    Args:
        model: A hub name, or a Hugging Face folder with safetensors weights.
        tp: The number of ranks, from 1 to the number of attention heads. By default 1, or the length of `device`.
        device: "cpu"; "cuda" for one GPU a rank; "cuda:N" for all ranks on that GPU; or a list with one name a
            rank. By default "cuda" if there is a GPU.
        dtype: "float32", "float16", "bfloat16" or the PyTorch type. By default the checkpoint's.
        threads: CPU threads, shared among the ranks. By default one for each core that the process may use.
        kv_cache_bytes: The most that each rank's KV cache may grow to. By default 90% of what is free after loading.
        timeout: Seconds that a rank waits for another.
        revision: A branch, tag or commit of a hub model.
    """
    options = devices.engine_options(
        tp=tp, device=device, threads=threads, kv_cache_bytes=kv_cache_bytes, timeout=timeout
    )
    return load_folder(ModelFolder(model, revision), options, dtype)


def load_folder(folder: ModelFolder, options: _core.EngineOptions, dtype: Any) -> Model:
    wanted = None if dtype is None else devices.parse_dtype(dtype)
    config = folder.config()
    family, spec = describe(config)
    spec.check_ranks(len(options.devices.names))  # Before any weights are downloaded.
    tensors = canonical_tensors(family, spec, folder.tensors())
    options.devices.dtype = tensors["layers.0.query.weight"].dtype if wanted is None else wanted
    defaults = read_defaults(folder.generation_config(), spec)
    tokenizer = Tokenizer.from_folder(folder.path)
    return Model(_core.Engine(spec, tensors, options), spec, tokenizer, defaults)
