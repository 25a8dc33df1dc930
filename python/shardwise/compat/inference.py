"""init_inference."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise import _core, devices
from shardwise._util import arguments
from shardwise._util.progress import progress_bar
from shardwise.accelerator import get_accelerator
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.key_biases import examined_biases, warn_of_large_keys
from shardwise.compat import agreement
from shardwise.compat.anatomy import Anatomy, check_policy, refuse_expert_layers
from shardwise.compat.checkpoint import Checkpoint, companions_of, open_checkpoint
from shardwise.compat.config import InferenceConfig, Offload, read_config
from shardwise.compat.drafting import Drafting
from shardwise.compat.engine import InferenceEngine
from shardwise.compat.equivalence.verdict import Different, Equivalent, examine
from shardwise.compat.filling import fill, refuse_uninitialised_constants
from shardwise.compat.heads import head_file, install_head, own_weights
from shardwise.compat.live import LiveWeights, bytes_by_device, give_back_memory, require_weights
from shardwise.compat.parking import Parking, stuck_parameters
from shardwise.compat.runner import Runner, padding_shift_of
from shardwise.compat.sealing import Watch
from shardwise.compat.split.lockstep import SplitModel
from shardwise.compat.split.start import split_edited_model, split_model
from shardwise.compat.streaming import HostWeight, has_room, place
from shardwise.compat.takeover import TakenOver, take_over
from shardwise.distributed.job import Job, current_job, start_distributed
from shardwise.distributed.rendezvous import Rendezvous, members_of_group, reporting_failures
from shardwise.errors import ConfigError, OutOfMemoryError, StateError, UnsupportedError
from shardwise.families import FAMILIES
from shardwise.families.wrappers import WRAPPERS
from shardwise.loading import check_before_reading
from shardwise.model import summarize
from shardwise.speculation import PREFIX

# What Anatomy raises for a class or a config that only shares its model_type with one of transformers'.
_UNKNOWN_MODEL = (NotImplementedError, AttributeError, KeyError, StopIteration)
_KEEP_THEIR_IMAGES = ("gemma3",)  # Scripts that give them images under kernel injection go on working.


def _has_kernels(model_type: str, settings: InferenceConfig) -> bool:
    """The engine takes no images, so a model with a vision tower stays in PyTorch unless the engine is asked for."""
    if model_type not in WRAPPERS:
        return model_type in FAMILIES
    return settings.needs_engine or (settings.kernel_inject and model_type not in _KEEP_THEIR_IMAGES)


def init_inference(model: torch.nn.Module, config: Any = None, **kwargs: Any) -> InferenceEngine:
    """DeepSpeed's entry point. It changes `model` in place, and returns a module that wraps it.

    With one rank and no kernel injection the model is only cast and moved. Otherwise the engine takes this rank's
    slice of each weight, the original is freed, and the model's `forward` and `generate` run on the engine. A model
    of a family that the engine lacks is split inside PyTorch, by `injection_policy` or else by transformers' plan.
    PyTorch also runs a model that has been edited so that the engine would compute something else.
    `config` is a dict or the path of a JSON file, and keywords add to it; docs/deepspeed.md lists the fields.
    """
    settings = read_config(config, kwargs)
    require_fresh(model)
    return InferenceEngine(model, wrap(model, settings))


def require_fresh(model: torch.nn.Module) -> None:
    """Refuses a model whose weights an earlier call, or DeepSpeed, has taken."""
    if not isinstance(model, torch.nn.Module):
        raise arguments.wrong_type("model", model, "a PyTorch module")
    if any(isinstance(module, TakenOver) for module in model.modules()):
        raise StateError("the engine holds this model's weights already; load the model again to wrap it anew")
    if any(isinstance(module, SplitModel) for module in model.modules()):
        raise StateError("this model is split already; load it again to wrap it anew")
    if any(isinstance(parameter, HostWeight) for parameter in model.parameters()):
        raise StateError("this model is offloaded already; load it again to wrap it anew")
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise StateError(
            "DeepSpeed has partitioned this model's weights; start the script with `shardwise launch`, "
            "or load the model without HfDeepSpeedConfig and DeepSpeed's zero.Init"
        )


def wrap(model: torch.nn.Module, settings: InferenceConfig) -> Runner | None:
    """Changes `model` in place. Returns None if PyTorch runs it."""
    refuse_expert_layers(model)
    check_policy(model, settings.injection_policy)
    family = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    has_kernels = _has_kernels(family, settings)
    if settings.kernel_inject and not has_kernels and dataclasses.replace(settings, kernel_inject=False).only_casts:
        warnings.warn(f"shardwise has no kernels for {family} models, so this one is only cast and moved", stacklevel=3)
        settings = dataclasses.replace(settings, kernel_inject=False)

    job = current_job()
    if job:
        start_distributed(job, settings.timeout)
    loading = _Loading(model, settings, job, family)
    if settings.tp_size > 1 and not has_kernels:
        loading.split_in_pytorch()
    elif settings.only_casts:
        loading.cast_and_move("run by PyTorch (no kernel injection)")
    elif settings.offloads and not has_kernels:
        loading.run_whole("it has a vision tower" if family in WRAPPERS else f"there are no kernels for {family}")
    else:
        return loading.start_engine_if_equivalent()
    return None


class _Loading:
    def __init__(self, model: torch.nn.Module, settings: InferenceConfig, job: Job | None, family: str) -> None:
        self._model, self._settings, self._job, self._family = model, settings, job, family
        self._is_first = job is None or job.rank == 0
        self._is_multiprocess = job is not None and job.size > 1 and settings.tp_size > 1
        self._save_path = settings.save_path and arguments.folder("save_mp_checkpoint_path", settings.save_path)
        self._checkpoint: Checkpoint | None = None
        floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        self._dtype = settings.dtype or next(floats, torch.float32)
        self._device = self._choose_device()
        if self._device.type == "cuda" and job:
            torch.cuda.set_device(self._device)

    def _choose_device(self) -> torch.device:
        """Where the model's inputs and outputs lie."""
        if self._settings.keep_on_host or get_accelerator().device_name() == "cpu":
            return torch.device("cpu")
        present = next((parameter.device for parameter in self._model.parameters() if parameter.is_cuda), None)
        if present and not self._is_multiprocess:
            return present
        return torch.device(devices.own_gpu(self._job) if self._job else f"cuda:{torch.cuda.current_device()}")

    def _rank_devices(self) -> list[str]:
        """Without a launcher, ranks take the GPUs in turn from the model's on."""
        ranks = range(self._settings.tp_size)
        if self._device.type == "cpu" or self._is_multiprocess:
            return [str(self._device) for _ in ranks]
        return [f"cuda:{(self._device.index + rank) % torch.cuda.device_count()}" for rank in ranks]

    def _say(self, text: str) -> None:
        if self._is_first:
            print(f"shardwise: {text}", file=sys.stderr, flush=True)

    def _dtype_name(self) -> str:
        return str(self._dtype).removeprefix("torch.")

    def _open_checkpoint(
        self, anatomy: Anatomy, *, reads_towers: bool, before_reading: Callable[[ModelFolder], None] | None = None
    ) -> Checkpoint:
        self._checkpoint = open_checkpoint(
            anatomy,
            self._settings.checkpoint,
            self._settings.base_dir,
            reads_towers=reads_towers,
            before_reading=before_reading,
        )
        return self._checkpoint

    def _companions(self, anatomy: Anatomy, *, only_names: bool = False) -> dict[str, bytes]:
        own = own_weights(self._model, anatomy.parameters())
        head = (b"" if only_names else head_file(own)) if own else None
        return companions_of(self._model, self._checkpoint, self._settings.save_path or "", head)

    def _check_saving(self, anatomy: Anatomy) -> None:
        """While a refusal still costs the caller nothing."""
        if self._save_path and self._is_first:
            _core.check_saving(self._save_path, self._companions(anatomy, only_names=True))

    def _examine(self, *, ignores_training: bool) -> Equivalent | Different:
        if self._family not in (*FAMILIES, *WRAPPERS):
            Anatomy(self._model)  # It says what is supported.
        return examine(self._model, ignores_training=ignores_training)

    def _refuse_what_needs_the_engine(self, reason: str) -> None:
        settings = self._settings
        for is_asked, what, fix in [
            (settings.quantizes, settings.quantization.name, f"use a 16-bit dtype without {settings.quantize_key}"),
            (settings.reproducible, "reproducible=True", "omit it"),
            (settings.kv_cache_dtype, "kv_cache_dtype", "omit it"),
            (settings.speculate, "speculate", "omit it"),
            (settings.save_path, "save_mp_checkpoint_path", "use save_pretrained"),
        ]:
            if is_asked:
                raise UnsupportedError(
                    f"{what} is for models that the engine can run, and it cannot run this one, since {reason}; "
                    f"undo that, or {fix}"
                )

    def _require_room_in_pytorch(self) -> None:
        """PyTorch would run out of memory half-way, with a part of the model cast."""
        if self._family not in FAMILIES or self._dtype == torch.float64:
            return
        with contextlib.suppress(ConfigError, *_UNKNOWN_MODEL):  # PyTorch runs more than the engine can size.
            anatomy, name, on_gpu = Anatomy(self._model), str(self._device), self._device.type == "cuda"
            held = bytes_by_device(anatomy).get(name, 0)
            needed = sum(parameter.numel() for parameter in self._model.parameters()) * self._dtype.itemsize
            give_back_memory()
            is_unseen = on_gpu and _core.count_gpus().problem  # As in a build without CUDA.
            free = torch.cuda.mem_get_info(self._device)[0] if is_unseen else _core.free_memory_of(name).free
            if needed > free + held:
                setup = _core.Setup(1, devices.parse_dtype(self._dtype), on_gpu, 1)
                if misfit := _core.explain_misfit(anatomy.spec, setup, [_core.FreeMemory(name, name, free + held)]):
                    raise OutOfMemoryError(misfit)

    def _fill(self, device: torch.device) -> None:
        try:
            anatomy = Anatomy(self._model)
        except _UNKNOWN_MODEL as error:
            raise UnsupportedError(
                f"checkpoint= cannot fill a {type(self._model).__name__} ({error}); "
                "omit it, and load the weights with from_pretrained"
            ) from error
        refuse_uninitialised_constants(anatomy)
        checkpoint = self._open_checkpoint(anatomy, reads_towers=True)
        if name := devices.quantization_name(anatomy.spec.quantization):
            raise ConfigError(
                f"the checkpoint has {name} weights, which need the engine; "
                "set replace_with_kernel_inject=True, and leave the model unedited"
            )
        fill(anatomy, checkpoint.tensors, device, self._dtype, checkpoint.head)
        self._model.eval()

    def _anatomy_to_save(self) -> Anatomy:
        """A pre-sharded folder says that the engine computes the model. Dropout is no part of what is saved."""
        verdict = self._examine(ignores_training=True)
        if isinstance(verdict, Different):
            self._refuse_what_needs_the_engine(verdict.reason)
        anatomy = Anatomy(self._model)
        self._check_saving(anatomy)
        return anatomy

    def _streams(self) -> bool:
        """Whether PyTorch leaves the matrices on the host."""
        if self._device.type == "cpu" or not self._settings.offloads:
            return False
        return self._settings.offload is Offload.ALWAYS or not has_room(self._model, self._device, self._dtype)

    def cast_and_move(self, how: str) -> None:
        model, dtype = self._model, self._dtype
        streams = self._streams()
        if not streams:
            self._require_room_in_pytorch()
        anatomy = self._anatomy_to_save() if self._save_path else None
        if self._settings.checkpoint:
            self._fill(torch.device("cpu") if streams else self._device)
        require_weights(model)

        # A model loaded in 16 bits keeps some buffers in float32, which a needless cast would round.
        casts = self._settings.dtype and any(p.is_floating_point() and p.dtype != dtype for p in model.parameters())
        if self._settings.offloads:
            held = place(model, self._device, dtype if casts else None, streams=streams, pin=self._settings.pin_memory)
            how += f"; {_core.format_bytes(held)} of weights stay in host memory" if held else ""
        else:
            model.to(self._device, *([dtype] if casts else []))
        give_back_memory()
        self._say(f"{self._family} in {self._dtype_name()} on {self._device}, {how}")
        if anatomy and self._save_path and self._is_first:
            live = LiveWeights(anatomy)
            _core.save_tensors(
                self._save_path,
                self._companions(anatomy),
                anatomy.spec,
                devices.parse_dtype(dtype),
                1,
                live.tensors,
                lambda names, *_: live.lend(names, release=False),
            )

    def run_whole(self, reason: str) -> None:
        self._refuse_what_needs_the_engine(reason)
        self.cast_and_move(f"run whole by PyTorch on one rank, since {reason}")

    def _refuse_offloading_a_split(self) -> None:
        if self._settings.offloads:
            raise UnsupportedError(
                f"offload_param with tp_size={self._settings.tp_size} is for models that the engine can run, and "
                f"PyTorch runs this {self._family} model; omit offload_param, or set tp_size to 1"
            )

    def split_in_pytorch(self) -> None:
        self._refuse_offloading_a_split()
        summary = split_model(self._model, self._settings, self._job, self._family, self._device)
        self._say(f"{self._family} in {self._dtype_name()}, {summary}")

    def _reasons_of_all_ranks(self, mine: str) -> list[str]:
        if self._job is None or not self._is_multiprocess:
            return [mine]
        members = self._settings.members or members_of_group(self._job, self._settings.tp_size)
        rendezvous = Rendezvous(self._job, members, self._settings.timeout)
        rendezvous.post("difference", mine)
        return rendezvous.collect("difference")

    def start_engine_if_equivalent(self) -> Runner | None:
        # Like from_pretrained, checkpoint= leaves the model in eval mode.
        verdict = self._examine(ignores_training=bool(self._settings.checkpoint))
        reasons = self._reasons_of_all_ranks(verdict.reason if isinstance(verdict, Different) else "")
        if isinstance(verdict, Equivalent) and not any(reasons):
            return self._start_engine(verdict)

        rank, reason = next((rank, reason) for rank, reason in enumerate(reasons) if reason)
        are_alike = len(set(reasons)) == 1  # Otherwise each rank's share would come from another model.
        reason = reason if are_alike else f"{reason} on rank {rank}"
        if self._job is None or not self._is_multiprocess:
            self.run_whole(reason)
            return None
        self._refuse_what_needs_the_engine(reason)
        self._refuse_offloading_a_split()
        if self._settings.checkpoint:
            self._fill(torch.device("cpu"))
        require_weights(self._model)
        summary = split_edited_model(self._model, self._settings, self._job, self._device, reason, may_cut=are_alike)
        self._say(f"{self._family} in {self._dtype_name()}, {summary}")
        return None

    def _start_engine(self, verdict: Equivalent) -> Runner:
        settings, anatomy, watch = self._settings, verdict.anatomy, Watch(verdict.anatomy, verdict.code)
        options = devices.engine_options(
            device=self._rank_devices(),
            reproducible=settings.reproducible,
            kv_cache_dtype=settings.kv_cache_dtype,
            timeout=settings.timeout,
            job=self._job,
            members=settings.members,
        )
        with reporting_failures(options.devices):
            anatomy.spec.quantization = settings.quantization
            self._check_saving(anatomy)
            if settings.min_tokens > (context := anatomy.spec.context):
                raise ConfigError(
                    f"min_out_tokens={settings.min_tokens} passes the model's context of {context}; lower it"
                )
            options.min_tokens = settings.min_tokens
            if settings.offloads and options.devices.on_gpu:
                options.devices.offload = True
            options.devices.dtype = devices.parse_dtype(self._dtype)
            padding_shift = None if settings.checkpoint else padding_shift_of(anatomy.body, self._dtype)
            drafting = Drafting(anatomy, settings, options)
            give_back_memory()
            if settings.checkpoint:
                engine = self._load_checkpoint(anatomy, options, drafting)
            else:
                engine = self._load_live(anatomy, watch, options, drafting)
        runner = Runner(engine, anatomy.spec, anatomy.family, self._device, self._dtype, self._is_multiprocess)
        runner.padding_shift, runner.separates_packed = padding_shift, verdict.separates_packed
        runner.head_reads_padding = anatomy.spec.causal and hasattr(self._model, "qa_outputs")
        if not hasattr(self._model.get_input_embeddings(), "embed_scale"):
            runner.late_scale = anatomy.spec.embedding_scale
        take_over(anatomy, runner, watch, self._device, self._dtype)
        agreement.align_device_generator(runner)

        weights = _core.format_bytes(max(use.weights for use in engine.memory()))
        types = devices.describe_types(self._dtype_name(), devices.quantization_name(anatomy.spec.quantization))
        self._say(f"{self._family} in {types}, {summarize(engine)}{drafting.summary}; {weights} of weights a rank")
        if self._is_multiprocess and not settings.checkpoint:
            self._say(
                "every rank loaded the whole model first; to avoid that, build it under OnDevice(dtype, device='meta') "
                "and pass checkpoint=, or use shardwise.load"
            )
        # Other groups of the job hold the same model.
        if self._save_path and any(engine.exchange("saver", b"yes" * self._is_first)):
            engine.save(self._save_path, self._companions(anatomy))
        return runner

    def _load_checkpoint(self, anatomy: Anatomy, options: _core.EngineOptions, drafting: Drafting) -> _core.Engine:
        """The model's own weights, if it has any, stay until the others are in."""
        options.freed_after_loading = bytes_by_device(anatomy)

        def before_reading(folder: ModelFolder) -> None:
            speculator = drafting.describe(folder)
            check_before_reading(anatomy.spec, options, options.devices.dtype)
            speculator.read()

        checkpoint = self._open_checkpoint(anatomy, reads_towers=False, before_reading=before_reading)
        tensors = checkpoint.tensors | drafting.beside_checkpoint(checkpoint)
        if self._settings.kv_cache_dtype:
            warn_of_large_keys(anatomy.spec, checkpoint.tensors)
        with progress_bar("Loading", shown=self._is_first) as observer:
            engine = _core.Engine(anatomy.spec, tensors, options, observer)
        install_head(anatomy, checkpoint.head, self._device, self._dtype)
        self._model.eval()
        return engine

    def _load_live(
        self, anatomy: Anatomy, watch: Watch, options: _core.EngineOptions, drafting: Drafting
    ) -> _core.Engine:
        if self._settings.kv_cache_dtype:
            _warn_of_large_live_keys(anatomy)
        live, parking, stuck = LiveWeights(anatomy), Parking(anatomy), stuck_parameters(anatomy)
        options.hand_over = live.hand_over(kept=stuck)
        drafting.prepare_for_live_model()
        try:
            if not _fits(anatomy.spec, options) and parking.park(stuck):
                options.hand_over = live.hand_over()
            tensors = live.tensors | drafting.beside_live_model()
            with progress_bar("Loading", shown=self._is_first) as draw:

                def observer(names: Sequence[str], done: int, total: int) -> None:
                    live.lend([name for name in names if not name.startswith(PREFIX)], release=True)
                    draw(names, done, total)

                return _core.Engine(anatomy.spec, tensors, options, observer)
        except BaseException:
            if live.has_released:
                take_over(anatomy, None, watch, self._device, self._dtype)
            else:
                parking.undo()
            raise


def _warn_of_large_live_keys(anatomy: Anatomy) -> None:
    live = LiveWeights(anatomy)
    live.lend(examined_biases(anatomy.spec), release=False)
    try:
        warn_of_large_keys(anatomy.spec, live.tensors)
    finally:
        live.lend([], release=False)


def _fits(spec: _core.ModelSpec, options: _core.EngineOptions) -> bool:
    try:
        _core.require_fit(spec, options)
    except OutOfMemoryError:
        return False
    return True
