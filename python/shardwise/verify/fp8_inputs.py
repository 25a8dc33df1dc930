"""Gives transformers' side the rounding of fp8 tensor cores, so that its error is a fair bound on the engine's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardwise import _core
from shardwise.checkpoints.quantized.quantization import format_key
from shardwise.checkpoints.views import canonical_views
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.live import describe_parameters

_LARGEST = 448
_FIRST_CAPABILITY = 89
# Where each product has its inputs. Its weight follows them.
_PRODUCTS: dict[Any, int] = {torch.nn.functional.linear: 0, torch.addmm: 1, torch.bmm: 0, torch.Tensor.matmul: 0}


def may_round_inputs(devices: _core.DeviceOptions) -> bool:
    if not devices.on_gpu or devices.dtype == _core.DType.float32 or devices.reproducible:
        return False
    return any(
        _core.describe_gpu(int(name.partition(":")[2])).capability >= _FIRST_CAPABILITY for name in devices.names
    )


def round_rows(values: torch.Tensor, *, by_power_of_two: bool = True) -> torch.Tensor:
    """To E4M3. Each row has a scale, which makes its largest value 448, or as near below as a power of two can."""
    scale = (values.float().abs().amax(-1, keepdim=True) / _LARGEST).clamp(min=torch.finfo().tiny)
    scale = scale.log2().ceil().exp2() if by_power_of_two else scale
    return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(values.dtype)


class Fp8Inputs(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Rounds each token's inputs to E4M3 in the products with the weights that `spec` allows that for."""

    def __init__(self, model: torch.nn.Module, spec: _core.ModelSpec) -> None:
        super().__init__()
        formats, usual = spec.formats, _core.MatrixFormat(_core.WeightFormat.fp8, fp8_inputs=True)
        names = [
            name
            for name, (held, _) in spec.quantized_tensors().items()
            if held == _core.WeightFormat.fp8 and formats.get(format_key(name), usual).fp8_inputs
        ]
        self._weights: set[int] = set()
        if names:
            anatomy = Anatomy(model)
            views = canonical_views(anatomy.family, spec, describe_parameters(anatomy))
            self._weights = {anatomy.weight(views[name].tensor.name).untyped_storage().data_ptr() for name in names}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        place = _PRODUCTS.get(func, len(args))
        if place + 1 < len(args) and args[place + 1].untyped_storage().data_ptr() in self._weights:
            args = (*args[:place], round_rows(args[place]), *args[place + 1 :])
        return func(*args, **kwargs or {})
