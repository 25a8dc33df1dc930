"""Reads init_inference's config: every field, alias and old spelling. docs/deepspeed.md says what each does."""

import difflib
import enum
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwise import _core, devices
from shardwise._util import arguments
from shardwise.checkpoints.files import read_json
from shardwise.errors import ConfigError
from shardwise.speculation import OTHER_KEYWORDS, Speculate, check_speculate

_DTYPES = {
    torch.float16: ("fp16", "float16", "half", "torch.float16"),
    torch.float32: ("fp32", "float32", "float", "torch.float32"),
    torch.bfloat16: ("bf16", "bfloat16", "bfloat", "torch.bfloat16"),
    torch.int8: ("int8", "torch.int8"),
}

# The keys of each section. Other spellings follow a key, joined by "=".
_QUANTISER = "enabled num_bits q_type q_groups"
_KEYS = {
    "": """
        dtype replace_with_kernel_inject=kernel_inject tensor_parallel=tp mp_size mpu max_out_tokens=max_tokens
        min_out_tokens=min_tokens enable_cuda_graph checkpoint base_dir save_mp_checkpoint_path
        injection_policy=injection_dict replace_method injection_policy_tuple keep_module_on_host return_tuple
        triangular_masking=tm training_mp_size config=args quant zero moe ep_size moe_experts moe_type
        ep_group=expert_group ep_mp_group=expert_mp_group checkpoint_config=ckpt_config use_triton triton_autotune
        set_empty_params transposed_mode quantization_setting module_key timeout quantize reproducible kv_cache_dtype
        speculate
    """,
    "tensor_parallel": "enabled tp_size tp_grain_size mpu tp_group",
    "quant": "enabled qkv weight activation",
    "quant.qkv": "enabled",
    "quant.weight": f"{_QUANTISER} quantized_initialization post_init_quant",
    "quant.activation": _QUANTISER,
    "moe": "enabled ep_size moe_experts=num_experts type ep_group=expert_group ep_mp_group",
    "checkpoint_config": "checkpoint_dir save_mp_checkpoint_path base_dir",
    "zero": """
        stage allgather_bucket_size allgather_partitions contiguous_gradients cpu_offload cpu_offload_param
        cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks ignore_unused_parameters leaf_module
        legacy_stage1 load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear
        mics_hierarchical_params_gather mics_shard_size offload_optimizer offload_param overlap_comm
        override_module_apply pipeline_loading_checkpoint reduce_bucket_size reduce_scatter round_robin_gradients
        sub_group_size use_multi_rank_bucket_allreduce zenflow zero_hpz_partition_size zero_quantized_gradients
        zero_quantized_nontrainable_weights zero_quantized_weights zeropp_loco_param
        stage3_gather_fp16_weights_on_model_save
        gather_16bit_weights_on_model_save=stage3_gather_16bit_weights_on_model_save
        max_live_parameters=stage3_max_live_parameters max_reuse_distance=stage3_max_reuse_distance
        model_persistence_threshold=stage3_model_persistence_threshold
        module_granularity_threshold=stage3_module_granularity_threshold
        param_persistence_threshold=stage3_param_persistence_threshold
        prefetch_bucket_size=stage3_prefetch_bucket_size
        use_all_reduce_for_fetch_params=stage3_use_all_reduce_for_fetch_params
    """,
    "zero.offload_param": "device pin_memory nvme_path buffer_count buffer_size max_in_cpu",
}
_REPLACEMENTS = {
    "mp_size": "tensor_parallel.tp_size",
    "mpu": "tensor_parallel.mpu",
    "ep_size": "moe.ep_size",
    "moe_experts": "moe.moe_experts",
    "moe_type": "moe.type",
    "ep_group": "moe.ep_group",
    "ep_mp_group": "moe.ep_mp_group",
}
_REFUSED = {
    "config": "set model.config instead",
    "set_empty_params": "it belongs to DeepSpeed's training engine, so omit it",
    "transposed_mode": "it belongs to DeepSpeed's training engine, so omit it",
}


class Offload(enum.Enum):
    """When a model that PyTorch runs leaves its matrices on the host. The engine leaves only what does not fit."""

    NEVER = enum.auto()
    IF_TOO_LARGE = enum.auto()
    ALWAYS = enum.auto()


@dataclass(frozen=True)
class InferenceConfig:
    dtype: torch.dtype | None  # None keeps the model's.
    quantization: _core.WeightFormat
    reproducible: bool
    kv_cache_dtype: str | None
    speculate: Speculate
    kernel_inject: bool
    tp_size: int
    members: list[int] | None  # The job's ranks that form this process's group, if the caller chose them.
    min_tokens: int
    checkpoint: Any
    base_dir: str
    save_path: str | None
    injection_policy: Mapping[Any, Any]
    keep_on_host: bool
    timeout: float
    offload: Offload
    pin_memory: bool
    quantize_key: str = "quantize"  # How the caller's config spells it.

    @property
    def offloads(self) -> bool:
        return self.offload is not Offload.NEVER

    @property
    def quantizes(self) -> bool:
        return self.quantization != _core.WeightFormat.dense

    @property
    def needs_engine(self) -> bool:
        return self.quantizes or self.reproducible or self.kv_cache_dtype is not None or self.speculate is not None

    @property
    def only_casts(self) -> bool:
        return self.tp_size == 1 and not (self.kernel_inject or self.needs_engine or self.offloads)


def _warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, stacklevel=5)


def _set_once(fields: dict[str, Any], path: str, value: Any, spelling: str) -> None:
    if path in fields and fields[path] != value:
        raise ConfigError(f"{path} is given twice, as {fields[path]!r} and as {spelling}={value!r}; give it once")
    fields[path] = value


def _flatten(section: str, given: Any, fields: dict[str, Any]) -> None:
    """Adds a section's values to `fields` by their full names. None and "auto" select the default."""
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"{section}={given!r} is no dict; give one with keys among {', '.join(_KEYS[section].split())}"
        )
    names = {spelling: key.partition("=")[0] for key in _KEYS[section].split() for spelling in key.split("=")}
    for spelling, value in given.items():
        if spelling not in names:
            close = difflib.get_close_matches(str(spelling), names, n=1, cutoff=0.75)
            close = ["speculate"] if spelling in OTHER_KEYWORDS and not section else close
            advice = f"did you mean {close[0]}?" if close else "remove it"
            raise ConfigError(f"{spelling} is not an option of {section or 'init_inference'}; {advice}")
        path = f"{section}.{names[spelling]}".lstrip(".")
        if value is None or (isinstance(value, str) and value == "auto") or (path == "moe" and isinstance(value, bool)):
            continue
        if path in _KEYS:
            _flatten(path, value, fields)
        else:
            _set_once(fields, path, value, spelling)


def _merged(config: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = read_json(Path(config))
    if not isinstance(config, Mapping | None):
        raise ConfigError(f"config={config!r} is no dict or path of a JSON file; give other options by keyword")
    merged = dict(config or {})
    for name, value in keywords.items():
        _set_once(merged, name, value, f"the keyword {name}")
    return merged


def _dtype(value: Any) -> torch.dtype | None:
    found = next((dtype for dtype, names in _DTYPES.items() if value is dtype or value in names), None)
    if found is None and value is not None:
        raise ConfigError(f"dtype={value!r} is not supported; use torch.float16, bfloat16, float32 or int8")
    return found


def _flag(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    """Scripts pass flags on from command lines, as numbers or words."""
    value = fields.get(name, default)
    word = str(value).lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ConfigError(f"{name}={value!r} is no truth value; give True or False")
    return word in ("true", "1", "yes", "on")


def _whole(fields: Mapping[str, Any], name: str, default: int) -> int:
    value = fields.get(name, default)
    is_spelt = (isinstance(value, str) and value.isdecimal()) or (isinstance(value, float) and value.is_integer())
    return arguments.integer(name, int(value) if is_spelt else value, error=ConfigError)


def _path(fields: Mapping[str, Any], name: str) -> str:
    if not isinstance(fields.get(name, ""), str | os.PathLike):
        raise arguments.wrong_type(name, fields[name], "a path")
    return str(os.fspath(fields.get(name, "")))


def _group(fields: Mapping[str, Any]) -> tuple[int, list[int] | None]:
    size = devices.check_rank_count("tp_size", _whole(fields, "tensor_parallel.tp_size", 1))
    mpu = fields.get("tensor_parallel.mpu")
    if mpu is not None and not hasattr(mpu, "get_model_parallel_group"):
        raise ConfigError(f"mpu={mpu!r} has no get_model_parallel_group; give Megatron's mpu, or omit it")
    group = fields.get("tensor_parallel.tp_group") if mpu is None else mpu.get_model_parallel_group()
    if group is None:
        return size, None
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise ConfigError(f"tp_group={group!r} is no process group that holds this rank; give this rank's own")
    members = list(torch.distributed.get_process_group_ranks(group))
    if size not in (1, len(members)):
        raise ConfigError(f"tp_size={size} differs from the {len(members)} ranks of the given group; omit tp_size")
    return len(members), members


def _offload(fields: Mapping[str, Any]) -> Offload:
    device = fields.get("zero.offload_param.device", "cpu" if _flag(fields, "zero.cpu_offload_param") else "none")
    if device not in ("cpu", "nvme", "none"):
        raise ConfigError(f'offload_param.device={device!r} is not supported; use "cpu" or "none"')
    return Offload.NEVER if device == "none" else Offload.ALWAYS


def _remark_on(fields: dict[str, Any]) -> None:
    """Moves old spellings to their new names, and speaks up about what has no effect."""
    for name, advice in _REFUSED.items():
        if fields.get(name):
            raise ConfigError(f"{name}={fields[name]!r} is not supported; {advice}")
    for old, new in _REPLACEMENTS.items():
        if old in fields:
            _warn(f"{old} is deprecated; use {new}", DeprecationWarning)
            _set_once(fields, new, fields.pop(old), old)
    if "quantization_setting" in fields:
        _warn("quantization_setting has no effect; remove it")
    if any(name.startswith("quant.") for name in fields) and _flag(fields, "quant.enabled", True):
        _warn("quant has no effect, as in DeepSpeed, where dtype=torch.int8 is the way to ask for 8-bit weights")
    if _whole(fields, "zero.stage", 0) > 0 and _offload(fields) is Offload.NEVER:
        _warn(
            f"zero stage {fields['zero.stage']} has no effect without offload_param; add that to keep weights in host "
            "memory, or use tensor_parallel to split the model"
        )
    if fields.get("zero.offload_param.device") == "nvme":
        _warn('offload_param.device="nvme" is taken as "cpu": offloaded weights must fit in host memory')
    if any(name.startswith("checkpoint_config.") for name in fields):
        _warn("checkpoint_config has no effect; use the top-level checkpoint, base_dir and save_mp_checkpoint_path")
    if not _flag(fields, "tensor_parallel.enabled", True) and _whole(fields, "tensor_parallel.tp_size", 1) > 1:
        _warn("tensor_parallel.enabled=False has no effect; set tp_size to 1 to keep the model whole")


def read_config(config: Any, keywords: Mapping[str, Any]) -> InferenceConfig:
    fields: dict[str, Any] = {}
    _flatten("", _merged(config, keywords), fields)
    _remark_on(fields)
    if not isinstance(fields.get("injection_policy", {}), Mapping):
        raise arguments.wrong_type("injection_policy", fields["injection_policy"], "a dict keyed by layer class")
    tp_size, members = _group(fields)
    dtype = _dtype(fields.get("dtype"))
    if dtype is torch.int8:
        dtype = torch.float16
        if fields.setdefault("quantize", "int8") != "int8":
            raise ConfigError(f"dtype=torch.int8 contradicts quantize={fields['quantize']!r}; use torch.float16")
    result = InferenceConfig(
        dtype=dtype,
        quantization=devices.parse_quantization(fields.get("quantize")),
        reproducible=_flag(fields, "reproducible"),
        kv_cache_dtype=devices.cache_format_name(devices.parse_cache_format(fields.get("kv_cache_dtype"))),
        speculate=check_speculate(fields.get("speculate")),
        kernel_inject=_flag(fields, "replace_with_kernel_inject"),
        tp_size=tp_size,
        members=members,
        min_tokens=max(_whole(fields, "min_out_tokens", 1), 1),
        checkpoint=fields.get("checkpoint") or None,
        base_dir=_path(fields, "base_dir"),
        save_path=_path(fields, "save_mp_checkpoint_path") or None,
        injection_policy=fields.get("injection_policy", {}),
        keep_on_host=_flag(fields, "keep_module_on_host"),
        timeout=arguments.real("timeout", fields.get("timeout", 600)),
        offload=_offload(fields),
        pin_memory=_flag(fields, "zero.offload_param.pin_memory"),
    )
    if result.keep_on_host and not result.only_casts:
        raise ConfigError("keep_module_on_host=True needs one rank, and nothing that asks for the engine; omit it")
    return result
