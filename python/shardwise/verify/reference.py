"""transformers' side: eager attention on the CPU, so that it shares nothing with a GPU that is in doubt."""

import contextlib
import importlib.util
import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from shardwise import _core
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.views import Tensors
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.classes import build_decoder, generating_class
from shardwise.compat.filling import fill
from shardwise.compat.on_device import OnDevice
from shardwise.errors import CheckpointError, OutOfMemoryError
from shardwise.families.layers import keep_layers
from shardwise.families.wrappers import text_config
from shardwise.verify.fp8_cache import rounding_caches
from shardwise.verify.rounded_inputs import RoundedInputs, Rounding
from shardwise.verify.trace import Trace


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers would list every tensor of the layers that are left out."""
    logging = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(level)
            if had_bars:
                logging.enable_progress_bar()


def require_room(spec: _core.ModelSpec) -> None:
    sizes = {name: 4 * outputs * inputs for name, (outputs, inputs) in spec.required_tensors().items()}
    needed, free = sum(sizes.values()), _core.free_memory_of("cpu").free
    room = free * 2 // 3  # The files' 16-bit weights are mapped beside them.
    if needed > room:
        layer = sum(size for name, size in sizes.items() if name.startswith("layers.0."))
        fitting = len(spec.layers) + (room - needed) // layer
        raise OutOfMemoryError(
            f"transformers needs {_core.format_bytes(needed * 3 // 2)} of host memory for this model in float32, and "
            f"{_core.format_bytes(free)} is free; {f'use --layers {fitting}' if fitting > 0 else 'free some'}"
        )


def _read(folder: ModelFolder, config: Any, options: dict[str, Any]) -> Any:
    try:
        model = generating_class(config).from_pretrained(
            folder.path, config=config, generation_config=transformers.GenerationConfig(), **options
        )
        if folder.adapter_path not in (None, folder.path):  # transformers has loaded one that lies beside the weights.
            model.load_adapter(str(folder.adapter_path))
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"transformers cannot read a JSON file of {folder.name} ({error}); save it without a byte-order mark"
        ) from error
    return model


def _load(folder: ModelFolder, spec: _core.ModelSpec, tensors: Tensors, dtype: torch.dtype) -> Any:
    config = folder.whole_config()
    decoder = config.get_text_config()
    # A table with columns for each layer has another shape in the files than in a model with fewer layers.
    is_cut = len(spec.layers) < decoder.num_hidden_layers and "layers.0.layer_tokens.weight" in tensors
    config._experts_implementation = decoder._experts_implementation = "eager"  # Others need aligned widths.
    keep_layers(decoder, range(len(spec.layers)))
    attention = "sdpa" if config.model_type == "falcon" else "eager"  # Up to 5.17, Falcon's eager one adds ALiBi twice.
    options = {"attn_implementation": attention, "dtype": dtype}
    lacks_peft = folder.adapter_path is not None and importlib.util.find_spec("peft") is None
    is_plain = folder.has_whole_weights() and spec.quantization == _core.WeightFormat.dense
    if is_plain and generating_class(config) and not (lacks_peft or is_cut):
        return _read(folder, config, options)
    with OnDevice(dtype, "meta"):
        model = build_decoder(text_config(config), **options)
    anatomy = Anatomy(model)
    anatomy.spec.tied_head = spec.tied_head
    fill(anatomy, tensors, torch.device("cpu"), dtype)
    return model


def trace_reference(
    folder: ModelFolder,
    spec: _core.ModelSpec,
    tensors: Tensors,
    dtype: str,
    ids: list[int],
    *,
    inputs: Rounding | None = None,
    fp8_cache: bool = False,
) -> Trace:
    """transformers reads the files itself. It gets our `tensors` where it cannot, as for shards or without PEFT."""
    with _quietly(), torch.no_grad(), rounding_caches() if fp8_cache else contextlib.nullcontext():
        model = _load(folder, spec, tensors, getattr(torch, dtype)).eval()
        with RoundedInputs(model, spec, inputs) if inputs else contextlib.nullcontext():
            output = model(torch.tensor([ids]), output_hidden_states=True, use_cache=fp8_cache, return_dict=True)
    return Trace(
        output.logits[0].float().numpy(), [state[0].flatten(1).float().numpy() for state in output.hidden_states]
    )
