"""How one matrix is quantised, as a config says it."""

import enum
from dataclasses import dataclass

from shardwise._core import MatrixFormat, WeightFormat

ALL = 0  # As a count of the outputs or inputs that share a scale.


class Method(enum.Enum):
    """Whose names and packing the tensors have."""

    FP8 = "fp8"
    COMPRESSED_TENSORS = "compressed-tensors"
    MODELOPT = "ModelOpt"
    GPT_OSS = "mxfp4"
    AWQ = "AWQ"
    GPTQ = "GPTQ"
    GPTQ_V2 = "GPTQ v2"


@dataclass(frozen=True)
class Scheme:
    method: Method
    codes: WeightFormat
    scale_outputs: int = 1
    scale_inputs: int = ALL
    symmetric: bool = True
    fp8_inputs: bool = False
    byte_scales: bool = False  # Those of fp8 may be E8M0 exponents in plain bytes.

    @property
    def bits(self) -> int:
        return 8 if self.codes in (WeightFormat.fp8, WeightFormat.affine_int8) else 4

    @property
    def least_group(self) -> int:
        """What the inputs that share a scale must be a multiple of."""
        return 64 if self.codes == WeightFormat.fp8 else 32

    def matrix_format(self, inputs: int, *, has_bfloat16_scales: bool) -> MatrixFormat:
        """The smallest that holds the same values."""
        if self.codes in (WeightFormat.nvfp4, WeightFormat.mxfp4):
            return MatrixFormat(self.codes)
        shape = (self.codes, self.scale_outputs, self.scale_inputs)
        if shape == (WeightFormat.affine_int4, 1, 32) and self.symmetric and has_bfloat16_scales and inputs > 32:
            return MatrixFormat(WeightFormat.int4)
        power_of_two = self.scale_inputs & -self.scale_inputs
        return MatrixFormat(self.codes, ALL if self.scale_inputs >= inputs else power_of_two, self.fp8_inputs)
