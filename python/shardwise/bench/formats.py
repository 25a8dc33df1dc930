"""The formats of published checkpoints, which the benchmark fills with random codes."""

from shardwise import _core, devices
from shardwise._core import WeightFormat
from shardwise.checkpoints.quantized.quantization import Quantization
from shardwise.checkpoints.quantized.scheme import Method, Scheme
from shardwise.errors import ConfigError
from shardwise.families.family import Family

PUBLISHED = {
    "fp8-block": Scheme(Method.FP8, WeightFormat.fp8, 128, 128, fp8_inputs=True),
    "fp8-row": Scheme(Method.COMPRESSED_TENSORS, WeightFormat.fp8, fp8_inputs=True),
    "awq": Scheme(Method.AWQ, WeightFormat.affine_int4, 1, 128, symmetric=False),
    "gptq": Scheme(Method.GPTQ, WeightFormat.affine_int4, 1, 128),
    "nvfp4": Scheme(Method.MODELOPT, WeightFormat.nvfp4, 1, 16),
    "mxfp4": Scheme(Method.GPT_OSS, WeightFormat.mxfp4, 1, 32),
}
FORMATS = (*devices.QUANTIZATIONS, *PUBLISHED)


def set_format(family: Family, spec: _core.ModelSpec, name: str | None) -> None:
    """As in published files, the head and the token table stay as they are, and gpt-oss has only experts in MXFP4."""
    if name is not None and name not in FORMATS:
        raise ConfigError(f"--quantize {name} is unknown; use {', '.join(FORMATS)}")
    spec.quantization = devices.parse_quantization(None if name in PUBLISHED else name)
    if name in PUBLISHED:
        quantization = Quantization(PUBLISHED[name], only_experts=(family.model_type, name) == ("gpt_oss", "mxfp4"))
        spec.formats = quantization.estimate_formats(family, spec, "float16")
