"""Reads each method's config. A variant that the engine does not run is refused by its key."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardwise._core import WeightFormat
from shardwise.checkpoints.quantized.quantization import Quantization
from shardwise.checkpoints.quantized.scheme import ALL, Method, Scheme
from shardwise.checkpoints.quantized.settings import Settings
from shardwise.families.config import ConfigReader

MODELOPT_NAME = "hf_quant_config.json"
_KEY = "quantization_config"
_SKIPPED = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_INTEGERS = {4: WeightFormat.affine_int4, 8: WeightFormat.affine_int8}
_COMPRESSED_FORMATS = (
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)
_MODELOPT_SCHEMES = {
    "FP8": Scheme(Method.MODELOPT, WeightFormat.fp8, ALL, ALL, fp8_inputs=True),
    "NVFP4": Scheme(Method.MODELOPT, WeightFormat.nvfp4, 1, 16),
    "W4A16_NVFP4": Scheme(Method.MODELOPT, WeightFormat.nvfp4, 1, 16),
}


def _fp8(settings: Settings) -> Quantization:
    settings.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    settings.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    byte_scales = settings.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
    scheme = Scheme(Method.FP8, WeightFormat.fp8, ALL, ALL, fp8_inputs=True, byte_scales=byte_scales)
    if "weight_block_size" in settings.fields:
        outputs, inputs = settings.block("weight_block_size", scheme.least_group)
        scheme = replace(scheme, scale_outputs=outputs, scale_inputs=inputs)
    if "quantized_layers" in settings.fields:  # ModelOpt has requantised these, and ignored those that stay in fp8.
        return Quantization(scheme, _modelopt_targets(settings))
    has_fp4 = settings.choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
    experts = {"experts": Scheme(Method.FP8, WeightFormat.mxfp4, 1, 32)} if has_fp4 else {}
    return Quantization(scheme, experts, settings.names(*_SKIPPED))


def _gpt_oss(settings: Settings) -> Quantization:
    scheme = Scheme(Method.GPT_OSS, WeightFormat.mxfp4, 1, 32)
    return Quantization(scheme, skipped=settings.names(*_SKIPPED), only_experts=True)


def _in_groups(scheme: Scheme, settings: Settings) -> Scheme:
    if settings.get("group_size") == -1:
        return scheme
    return replace(scheme, scale_inputs=settings.multiple("group_size", scheme.least_group))


def _awq(settings: Settings) -> Quantization:
    settings.choice("bits", (4,))
    settings.choice("zero_point", (True,), True)
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ("gemm",), "gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.refusal("backend", "use a checkpoint in AutoAWQ's packing")
    scheme = _in_groups(Scheme(Method.AWQ, WeightFormat.affine_int4, symmetric=False), settings)
    return Quantization(scheme, skipped=settings.names(*_SKIPPED), takes_head=bool(settings.get("lm_head")))


def _gptq_scheme(settings: Settings) -> Scheme:
    settings.refuse_if_set("is_marlin_format", "adapter", "rotation")
    settings.choice("pack_dtype", ("int32",), "int32")
    key = "checkpoint_format" if "checkpoint_format" in settings.fields else "format"
    stated = settings.choice(key, ("gptq", "gptq_v2"), "gptq")
    settings.choice("format", (stated,), stated)
    codes, symmetric = _INTEGERS[settings.choice("bits", (4, 8))], settings.choice("sym", (True, False), False)
    return _in_groups(Scheme(Method.GPTQ if stated == "gptq" else Method.GPTQ_V2, codes, symmetric=symmetric), settings)


def _gptq(settings: Settings) -> Quantization:
    usual, targets = _gptq_scheme(settings), dict[str, Scheme | None]()
    dynamic = Settings(settings.get("dynamic", {}), f"{settings.path}.dynamic")
    for pattern in dynamic.fields:
        if pattern.startswith("-:"):
            targets["re:" + pattern.removeprefix("-:")] = None
        else:
            own = dynamic.inner(pattern)
            targets["re:" + pattern.removeprefix("+:")] = _gptq_scheme(
                Settings({**settings.fields, **own.fields}, own.path)
            )
    return Quantization(usual, targets, settings.names(*_SKIPPED), takes_head=bool(settings.get("lm_head")))


def _modelopt_scheme(settings: Settings) -> Scheme:
    scheme = _MODELOPT_SCHEMES[settings.choice("quant_algo", tuple(_MODELOPT_SCHEMES))]
    if scheme.codes == WeightFormat.nvfp4:
        settings.choice("group_size", (16,), 16)
    settings.refuse_if_set("pre_quant_scale")
    return scheme


def _modelopt_targets(settings: Settings) -> dict[str, Scheme]:
    layers = settings.inner("quantized_layers")
    return {name: _modelopt_scheme(layers.inner(name)) for name in layers.fields}


def _modelopt(settings: Settings) -> Quantization | None:
    if "quantization" in settings.fields:
        settings = settings.inner("quantization")
    if "quant_algo" not in settings.fields and "kv_cache_quant_algo" in settings.fields:
        return None
    if settings.choice("quant_algo", (*_MODELOPT_SCHEMES, "MIXED_PRECISION")) != "MIXED_PRECISION":
        return Quantization(_modelopt_scheme(settings), skipped=settings.names(*_SKIPPED))
    return Quantization(None, _modelopt_targets(settings), settings.names(*_SKIPPED))


def _compressed_scheme(group: Settings, stored_as: str) -> Scheme:
    weights = group.inner("weights")
    weights.refuse_if_set("dynamic")
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = weights.choice("num_bits", (8,) if stored_as in _COMPRESSED_FORMATS[:3] else (4, 8))
    symmetric = weights.choice("symmetric", (True,) if is_float else (True, False), True)
    if is_float and bits == 4:
        size = weights.choice("group_size", (16, 32))
        weights.choice("strategy", ("tensor_group" if size == 16 else "group",))
        return Scheme(Method.COMPRESSED_TENSORS, WeightFormat.nvfp4 if size == 16 else WeightFormat.mxfp4, 1, size)

    inputs = group.inner("input_activations").fields if "input_activations" in group.fields else {}
    fp8_inputs = is_float and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
    codes = WeightFormat.fp8 if is_float else _INTEGERS[bits]
    scheme = Scheme(Method.COMPRESSED_TENSORS, codes, symmetric=symmetric, fp8_inputs=fp8_inputs)
    match weights.choice("strategy", ("tensor", "channel", "group", "block")):
        case "tensor":
            return replace(scheme, scale_outputs=ALL)
        case "group":
            return _in_groups(scheme, weights)
        case "block":
            block = weights.block("block_structure", scheme.least_group)
            return replace(scheme, scale_outputs=block[0], scale_inputs=block[1])
    return scheme


def _compressed_tensors(settings: Settings) -> Quantization | None:
    settings.refuse_if_set("transform_config", "moe_sparsity_config")
    if settings.get("sparsity_config"):  # As "dense" it only reports the share of zeros.
        settings.inner("sparsity_config").choice("format", ("dense",))
    groups = Settings(settings.get("config_groups", {}), f"{settings.path}.config_groups")
    targets: dict[str, Scheme | None] = {}
    for group in map(groups.inner, groups.fields):
        if "weights" in group.fields:
            stored_as = (group if "format" in group.fields else settings).choice("format", _COMPRESSED_FORMATS)
            targets |= dict.fromkeys(group.names("targets"), _compressed_scheme(group, stored_as))
    if not targets:  # It quantises only activations or the KV cache.
        return None
    if table := targets.pop("Embedding", None):
        targets["embed_tokens"] = table
    return Quantization(targets.pop("Linear", None), targets, settings.names(*_SKIPPED), takes_head=True)


_METHODS: dict[str, Callable[[Settings], Quantization | None]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _gpt_oss,
    "awq": _awq,
    "gptq": _gptq,
}


def _find(config: Mapping[str, Any], modelopt: Mapping[str, Any] | None) -> tuple[str, Settings] | None:
    text = config.get("text_config")
    nested = text.get(_KEY) if isinstance(text, Mapping) else None
    beside = None if modelopt is None else ("modelopt", Settings(modelopt, MODELOPT_NAME))
    if not (config.get(_KEY) or nested):
        return beside
    settings = Settings(config[_KEY], _KEY) if config.get(_KEY) else Settings(nested, f"text_config.{_KEY}")
    if experts := config.get("expert_dtype"):  # DeepSeek-V4 keeps it outside.
        settings = Settings({"expert_dtype": experts, **settings.fields}, settings.path)
    says_algorithm = "quant_algo" in settings.fields or "quantization" in settings.fields
    method = settings.choice("quant_method", tuple(_METHODS), "modelopt" if says_algorithm else None)
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    is_complete = "quantized_layers" in settings.fields if is_mixed else says_algorithm
    return beside if beside and method == "modelopt" and not is_complete else (method, settings)


def read_quantization(config: Mapping[str, Any], modelopt: Mapping[str, Any] | None = None) -> Quantization | None:
    """From the fields of config.json, and those of ModelOpt's own file. None if no weights are quantised."""
    if not (found := _find(config, modelopt)):
        return None
    method, settings = found
    try:
        return _METHODS[method](settings)
    except re.error as error:
        raise ConfigReader.refusal(f"a pattern in {settings.path}", error.pattern, f"correct it: {error.msg}") from None
