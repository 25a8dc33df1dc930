"""Turns the options that place a model into the engine's."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise._util import arguments
from shardwise.distributed.job import Job
from shardwise.distributed.rendezvous import join_process_group, members_of_group
from shardwise.errors import ConfigError

QUANTIZATIONS = ("int8", "int4", "fp8")
_CACHE_FORMATS = {"auto": _core.CacheFormat.dense} | dict.fromkeys(
    ("fp8", "fp8_e4m3", "float8_e4m3fn"), _core.CacheFormat.fp8
)
_MAX_RANKS = 4096


def parse_dtype(dtype: Any) -> _core.DType:
    """Reads a type's name, or the PyTorch or NumPy type."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _core.DType.__members__:
        other = f', and quantize="{name}" for the weights' if name in QUANTIZATIONS else ""
        raise ConfigError(f'dtype={dtype!r} is not supported; use "float32", "float16" or "bfloat16"{other}')
    return _core.DType[name]


def wanted_dtype(dtype: Any) -> _core.DType | None:
    """None and "auto" leave the type to the checkpoint."""
    return None if dtype is None or (isinstance(dtype, str) and dtype == "auto") else parse_dtype(dtype)


def parse_quantization(quantize: Any) -> _core.WeightFormat:
    if quantize is None:
        return _core.WeightFormat.dense
    if not isinstance(quantize, str) or quantize not in QUANTIZATIONS:
        raise ConfigError(f'quantize={quantize!r} is not supported; use "int8", "int4" or "fp8", or omit it')
    return _core.WeightFormat[quantize]


def quantization_name(quantization: _core.WeightFormat) -> str | None:
    """Users need not tell integers with zero points from those without."""
    return None if quantization == _core.WeightFormat.dense else quantization.name.removeprefix("affine_")


def refuse_other_width(held: Iterable[_core.WeightFormat], wanted: _core.WeightFormat, source: object) -> None:
    """Codes are never quantised again, so `quantize` may only name what is there."""
    names = sorted({str(quantization_name(each)) for each in held})
    if (name := quantization_name(wanted)) and [name] != names:
        raise ConfigError(
            f"{source} holds {' and '.join(names)} weights, which cannot become {name}; "
            "ask for no quantisation, or start from the unquantised model"
        )


def parse_cache_format(kv_cache_dtype: Any) -> _core.CacheFormat:
    """Takes vLLM's spellings and the PyTorch type too."""
    name = "auto" if kv_cache_dtype is None else str(kv_cache_dtype).removeprefix("torch.")
    if name not in _CACHE_FORMATS:
        raise ConfigError(f'kv_cache_dtype={kv_cache_dtype!r} is not supported; use "fp8", or omit it to keep dtype')
    return _CACHE_FORMATS[name]


def cache_format_name(cache_format: _core.CacheFormat) -> str | None:
    return None if cache_format == _core.CacheFormat.dense else cache_format.name


def describe_types(dtype: str, quantize: str | None) -> str:
    return f"{dtype} with {quantize} weights" if quantize else dtype


def has_gpu() -> bool:
    # A card that we cannot use counts too: the engine then says why, instead of quietly taking the CPU.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return _core.count_gpus().count > 0 or (not hidden and any(Path("/dev").glob("nvidia[0-9]*")))


def cpu_is_forced() -> bool:
    """DeepSpeed's switch, for scripts that name no device."""
    return os.environ.get("DS_ACCELERATOR") == "cpu"


def check_rank_count(name: str, count: Any) -> int:
    if not 1 <= arguments.integer(name, count, error=ConfigError) <= _MAX_RANKS:
        raise ConfigError(f"{name}={count} is not a rank count; use 1 up to the model's number of attention heads")
    return int(count)


def check_stage_count(pp: Any) -> int:
    if not 1 <= arguments.integer("pp", pp, error=ConfigError) <= _MAX_RANKS:
        raise ConfigError(f"pp={pp} is not a stage count; use 1 up to the model's number of layers")
    return int(pp)


def _default_ranks(pp: int, processes: int) -> int:
    if processes > 1 and processes % pp != 0:
        raise ConfigError(
            f"the launcher started {processes} processes, which cannot form pp={pp} equal stages; "
            f"start a multiple of {pp}"
        )
    return max(processes, pp)


def _listed_devices(device: Sequence[Any], tp: int | None, pp: int) -> list[str]:
    if not device or len(device) % pp != 0 or tp not in (None, len(device) // pp):
        split = f"tp={tp or 1}" if pp == 1 else f"pp={pp}" if tp is None else f"tp={tp} and pp={pp}"
        advice = "name one a rank" + ", which makes tp times pp" * (pp > 1)
        raise ConfigError(f"device={device!r} names {len(device)} devices for {split}; {advice}")
    return [arguments.text("device", str(entry)) for entry in device]


def rank_devices(device: Any, tp: int | None, pp: int = 1, processes: int = 1) -> list[str]:
    """One device name for each rank, stage by stage. "cuda" is left for the caller to number."""
    if tp is not None and check_rank_count("tp", tp) * pp > _MAX_RANKS:
        raise ConfigError(f"tp={tp} and pp={pp} make {tp * pp} ranks; use at most {_MAX_RANKS}")
    if device is None:
        device = "cuda" if has_gpu() else "cpu"
    if isinstance(device, Sequence) and not isinstance(device, str):
        return _listed_devices(device, tp, pp)
    return [arguments.text("device", str(device))] * (tp * pp if tp else _default_ranks(pp, processes))


def own_gpu(job: Job) -> str:
    """A launcher shows each process all of the host's GPUs, or only its own."""
    return f"cuda:{job.local_rank % max(_core.count_gpus().count, 1)}"


def _library_folders() -> list[str]:
    """Where NVIDIA's wheels put cuBLASLt and NCCL."""
    folders = (Path(entry, "nvidia", package, "lib") for entry in sys.path for package in ("cu13", "cublas", "nccl"))
    return [str(folder) for folder in folders if folder.is_dir() and folder.is_absolute()]


def engine_options(
    *,
    tp: int | None = None,
    pp: int = 1,
    device: Any = None,
    reproducible: bool = False,
    prefix_cache: bool = False,
    offload: bool = False,
    memory: int | str | None = None,
    threads: int | None = None,
    kv_cache_bytes: int | str | None = None,
    kv_cache_dtype: Any = None,
    timeout: float = 600,
    job: Job | None = None,
    members: Sequence[int] | None = None,
) -> _core.EngineOptions:
    """In a job of several processes this one becomes one rank, and waits for the other `members` of its group."""
    options = _core.EngineOptions()
    options.devices.reproducible = arguments.flag("reproducible", reproducible)
    options.prefix_cache = arguments.flag("prefix_cache", prefix_cache)
    options.devices.offload = arguments.flag("offload", offload)
    options.devices.memory = None if memory is None else arguments.byte_count("memory", memory)
    options.cache_format = parse_cache_format(kv_cache_dtype)
    options.devices.timeout = arguments.real("timeout", timeout)
    options.devices.library_folders = _library_folders()
    if threads is not None:
        if arguments.integer("threads", threads, error=ConfigError) < 1:
            raise ConfigError(f"threads={threads} is too few; use 1 or more, or None for one on each core")
        options.devices.threads = threads
    if kv_cache_bytes is not None:
        options.kv_cache_bytes = arguments.byte_count("kv_cache_bytes", kv_cache_bytes)

    options.devices.stages = check_stage_count(pp)
    names = rank_devices(device, tp, options.devices.stages, job.size if job else 1)
    if job is None or job.size == 1:
        options.devices.names = [f"cuda:{rank}" if name == "cuda" else name for rank, name in enumerate(names)]
        options.devices.validate()
        return options
    members = members or members_of_group(job, len(names))
    name = names[members.index(job.rank)]
    options.devices.names = [own_gpu(job) if name == "cuda" else name]
    join_process_group(options.devices, job, members)
    return options
