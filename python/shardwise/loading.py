"""From a model's name to a running engine."""

import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from shardwise import _core, devices, links
from shardwise._util import arguments
from shardwise._util.progress import progress_bar
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.key_biases import warn_of_large_keys
from shardwise.checkpoints.repository import Token
from shardwise.checkpoints.unmerged import Lora, UnmergedAdapters, check_lora
from shardwise.checkpoints.views import Tensors
from shardwise.distributed.job import current_job
from shardwise.distributed.rendezvous import reporting_failures
from shardwise.embedding import Recipe, make_task, read_recipe, refuse_nested_model
from shardwise.errors import ConfigError, UnsupportedError
from shardwise.families.family import Family
from shardwise.generation import read_defaults
from shardwise.model import Model
from shardwise.speculation import OTHER_KEYWORDS, Speculate, Speculator, Target, check_speculate
from shardwise.text import Tokenizer
from shardwise.training import Updater
from shardwise.vision.opening import open_vision, tower_companions

# Our options, with the keywords that transformers, vLLM and DeepSpeed have for them.
_OTHER_NAMES = {
    "tp": ("tensor_parallel_size", "tensor_parallel", "tp_size", "tp_plan", "mp_size", "world_size", "num_gpus"),
    "pp": ("pipeline_parallel_size", "pipeline_parallel", "pp_size", "num_stages"),
    "device": ("device_map", "devices"),
    "dtype": ("torch_dtype",),
    "quantize": ("quantization", "quantization_config", "load_in_8bit", "load_in_4bit"),
    "offload": ("cpu_offload", "cpu_offload_gb", "offload_folder", "n_gpu_layers"),
    "memory": ("max_memory",),
    "prefix_cache": ("enable_prefix_caching",),
    "speculate": OTHER_KEYWORDS,
    "lora": ("enable_lora", "lora_modules", "adapters", "adapter"),
    "threads": ("num_threads", "n_threads"),
    "kv_cache_bytes": ("kv_cache_memory_bytes", "gpu_memory_utilization"),
    "kv_cache_dtype": ("cache_dtype", "cache_implementation"),
    "token": ("use_auth_token", "hf_token"),
}
_RENAMED = {theirs: ours for ours, names in _OTHER_NAMES.items() for theirs in names}


def load(
    model: str | os.PathLike[str],
    *,
    tp: int | None = None,
    pp: int = 1,
    device: str | Sequence[str] | None = None,
    dtype: Any = None,
    quantize: str | None = None,
    offload: bool = False,
    memory: int | str | None = None,
    reproducible: bool = False,
    prefix_cache: bool = False,
    speculate: Speculate = None,
    lora: Lora = None,
    images: bool | None = None,
    threads: int | None = None,
    kv_cache_bytes: int | str | None = None,
    kv_cache_dtype: Any = None,
    timeout: float = 600,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    **unknown: NoReturn,
) -> Model:
    """Loads a model and splits it across ranks, each of which reads only its own slice.

    Args:
        model: A hub name, a Hugging Face folder or a pre-sharded folder, quantised or not. A LoRA adapter is merged
            as it loads. An encoder or a sentence-transformers folder embeds or reranks, and does not generate.
        tp: The ranks that split each layer, from 1 to the number of attention heads. By default the length of
            `device`, else the number of processes that a launcher started, each divided by `pp`; else 1. Under a
            launcher each process is one rank.
        pp: Pipeline stages, from 1 to the number of layers. Each holds a run of the layers on `tp` ranks of its own.
        device: "cpu"; "cuda" for one GPU a rank; "cuda:N" for all ranks on that GPU; or a list with one name a
            rank, stage by stage. By default "cuda" if there is a GPU.
        dtype: "float32", "float16", "bfloat16" or the PyTorch type. By default, or "auto", the checkpoint's.
        quantize: "int8", "int4" or "fp8" rounds the weights to that. A checkpoint that is quantised stays as it is.
        offload: Keeps the weights that a GPU has no room for in host memory. It changes nothing if all fit.
        memory: The most that each rank takes of its device, as a number or such as "8GB". By default what is free.
        reproducible: Gives the same bits for any `tp` up to 8, any `pp`, any threads and any batch.
        prefix_cache: Keeps the KV cache of earlier requests, so that a prompt that begins alike starts sooner.
        speculate: Drafts several tokens a step and checks them in one pass, which changes no token. "lookup" drafts
            from the request's own text, and "mtp" with the checkpoint's prediction heads. A hub name or a folder
            names a smaller model with the same tokenizer, or EAGLE-3, DFlash or DSpark heads. True takes the
            checkpoint's heads if it has them and they fit, else lookup.
        lora: LoRA adapters by name, each a hub name or a folder. They stay apart from the weights, and each request
            chooses one, or none, with `adapter`.
        images: True loads the vision tower now, so that the KV cache leaves room for it, and False refuses images.
            By default the first image loads it.
        threads: CPU threads for this process, shared among its ranks. By default its share of the cores.
        kv_cache_bytes: The most that each rank's KV cache may grow to, as a number or such as "1GB". By default
            90% of what is free after loading.
        kv_cache_dtype: "fp8" keeps keys and values in 8 bits, at some cost in quality. By default they have `dtype`.
        timeout: Seconds that a rank waits for another.
        revision: A branch, tag or commit of a hub model.
        subfolder: Where in the folder or the repository the model lies.
        token: For a private or gated hub model. By default HF_TOKEN, or the one saved by a login. False sends none.
    """
    known = [name for name, option in inspect.signature(load).parameters.items() if option.kind is option.KEYWORD_ONLY]
    arguments.refuse_unknown("load", unknown, known, _RENAMED)
    check_speculate(speculate)
    check_lora(lora)
    images = None if images is None else arguments.flag("images", images)
    options = devices.engine_options(
        tp=tp,
        pp=pp,
        device=device,
        offload=offload,
        memory=memory,
        reproducible=reproducible,
        prefix_cache=prefix_cache,
        threads=threads,
        kv_cache_bytes=kv_cache_bytes,
        kv_cache_dtype=kv_cache_dtype,
        timeout=timeout,
        job=current_job(),
    )
    with reporting_failures(options.devices):
        folder = ModelFolder(model, revision, subfolder=subfolder, token=token)
        return load_folder(
            folder, options, dtype, quantize, device, speculate=speculate, lora=lora, images=images, token=token
        )


def choose_dtype(tensors: Tensors, wanted: _core.DType | None) -> _core.DType:
    """A quantised matrix has no type of its own, and was saved with the norms'. Other vectors may be wider."""
    ends = (".query.weight", ".latent_query.weight"), ("norm.weight",), ("",)
    types = (tensor.dtype for end in ends for name, tensor in tensors.items() if name.endswith(end))
    return next(dtype for dtype in (wanted, *types, _core.DType.float16) if dtype is not None)


def require_decoder(name: str, spec: _core.ModelSpec) -> None:
    if not spec.causal:
        raise UnsupportedError(
            f"{name} is an encoder, and predicts no next token; run it through load or init_inference"
        )


def check_before_reading(spec: _core.ModelSpec, options: _core.EngineOptions, dtype: _core.DType | None) -> None:
    """Refuses what can never load before any weights are downloaded. Their type is taken to be the smallest."""
    spec.check_ranks(options.devices.stage_ranks, options.devices.stages)
    options.devices.dtype = _core.DType.float16 if dtype is None else dtype
    _core.require_fit(spec, options)


def start_engine(
    spec: _core.ModelSpec,
    tensors: Tensors,
    options: _core.EngineOptions,
    wanted: _core.DType | None,
    speculator: Speculator | None = None,
) -> _core.Engine:
    options.devices.dtype = choose_dtype(tensors, wanted)
    if speculator:
        tensors = tensors | speculator.finish(options, tensors)
    if options.cache_format == _core.CacheFormat.fp8:
        warn_of_large_keys(spec, tensors)
    with progress_bar("Loading", shown=options.devices.first_rank == 0) as observer:
        return _core.Engine(spec, tensors, options, observer)


def _tensors(folder: ModelFolder, family: Family, spec: _core.ModelSpec, recipe: Recipe | None) -> Tensors:
    tensors = folder.tensors(family, spec)
    if recipe is None or recipe.needs_head:
        return tensors
    recipe.drop_head(spec)  # Again, since a checkpoint that has a head of its own unties the spec's.
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("head.")}


def _companions(folder: ModelFolder, family: Family, spec: _core.ModelSpec, recipe: Recipe | None) -> dict[str, bytes]:
    return folder.companion_files() | folder.head_file(family, spec) | (recipe.companions if recipe else {})


def load_folder(
    folder: ModelFolder,
    options: _core.EngineOptions,
    dtype: Any,
    quantize: Any = None,
    device: Any = None,
    *,
    speculate: Speculate = None,
    lora: Lora = None,
    images: bool | None = None,
    token: Token = None,
) -> Model:
    """`device` is as `load` was given it. It tells a process which devices the other ranks have."""
    wanted, quantization = devices.wanted_dtype(dtype), devices.parse_quantization(quantize)
    refuse_nested_model(folder)
    family, spec = folder.describe(quantization)
    if recipe := read_recipe(folder, spec):
        if not isinstance(speculate, bool | None):
            raise ConfigError(f"speculate={speculate!r} drafts tokens, and {folder.name} generates none; omit it")
        if lora:
            raise ConfigError(
                f"only a model that generates can switch adapters, and {folder.name} does not; omit lora, and load "
                "the adapter itself as the model"
            )
        recipe.drop_head(spec)
        speculate, options.prefix_cache = None, False
    speculator = Speculator(speculate, Target.of(folder, family, spec, quantization), token)
    speculator.configure(options)
    adapters = UnmergedAdapters(lora, family, spec, token)
    check_before_reading(adapters.added_to(spec), options, wanted)
    speculator.read()
    tensors = _tensors(folder, family, spec, recipe)
    task = make_task(recipe, folder, family, spec) if recipe else None
    defaults = {} if task else read_defaults(folder.generation_config(), spec)
    tokenizer = task.reader.tokenizer if task else Tokenizer.from_folder(folder.companions)
    companions = _companions(folder, family, spec, recipe)
    spec.adapters = adapters.specs
    options.devices.dtype = choose_dtype(tensors, wanted)
    vision = open_vision(folder, family, spec, options, images, lora, token)
    engine = start_engine(spec, tensors | adapters.tensors, options, wanted, speculator)
    if advice := links.advice(
        spec, options.devices, device, through_host=engine.placement().transport.through_host_memory
    ):
        print(advice, file=sys.stderr)
    updater = Updater(family, spec, folder.config_fields(), options.devices.names, task.name if task else "generate")
    return Model(engine, spec, tokenizer, defaults, companions, speculator.summary, task, updater, vision)


def shard(folder: ModelFolder, out: Path, tp: int, dtype: Any, quantize: Any = None, pp: int = 1) -> str:
    """Writes a pre-sharded folder without holding the model. Returns its types, in words."""
    wanted = devices.wanted_dtype(dtype)
    refuse_nested_model(folder)
    family, spec = folder.describe(devices.parse_quantization(quantize))
    # Without modules there is nothing more to save, and a classifier that `load` refuses can still be sharded.
    if recipe := read_recipe(folder, spec) if folder.module_files() or spec.causal else None:
        recipe.drop_head(spec)
    spec.check_ranks(devices.check_rank_count("tp", tp), devices.check_stage_count(pp))
    tensors = _tensors(folder, family, spec, recipe)
    saved = choose_dtype(tensors, wanted)
    companions = _companions(folder, family, spec, recipe) | tower_companions(folder)
    with progress_bar("Writing") as observer:
        _core.save_tensors(out, companions, spec, saved, tp, tensors, observer, pp)
    return devices.describe_types(saved.name, devices.quantization_name(spec.quantization))
