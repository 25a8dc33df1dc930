"""Gives transformers' side the engine's rounding of quantised products' inputs, so that its error is a fair bound."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from shardwise import _core
from shardwise.checkpoints.quantized.quantization import format_key
from shardwise.checkpoints.views import canonical_views
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.live import describe_parameters

Rounding = Literal["fp8", "int8"]  # On fp8 tensor cores, and on the CPU.

_LARGEST = 448
_FIRST_CAPABILITY = 89
_SPANS = {
    _core.WeightFormat[name]: span
    for name, span in {"int8": 64, "affine_int8": 64, "int4": 32, "affine_int4": 32, "mxfp4": 32, "nvfp4": 16}.items()
}
_Rounder = Callable[[torch.Tensor], torch.Tensor]
# Where each product has its inputs. Its weight follows them.
_PRODUCTS: dict[Any, int] = {torch.nn.functional.linear: 0, torch.addmm: 1, torch.bmm: 0, torch.Tensor.matmul: 0}


def input_rounding(devices: _core.DeviceOptions) -> Rounding | None:
    """What these devices may do."""
    if devices.dtype == _core.DType.float32 or devices.reproducible:
        return None
    if not devices.on_gpu:
        return "int8"
    cards = (_core.describe_gpu(int(name.partition(":")[2])) for name in devices.names)
    return "fp8" if any(card.capability >= _FIRST_CAPABILITY for card in cards) else None


def round_rows(values: torch.Tensor, *, by_power_of_two: bool = True) -> torch.Tensor:
    """To E4M3. Each row has a scale, which makes its largest value 448, or as near below as a power of two can."""
    scale = (values.float().abs().amax(-1, keepdim=True) / _LARGEST).clamp(min=torch.finfo().tiny)
    scale = scale.log2().ceil().exp2() if by_power_of_two else scale
    return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(values.dtype)


def round_spans(values: torch.Tensor, span: int) -> torch.Tensor:
    """To int8, with a scale for each `span` inputs."""
    width = values.shape[-1]
    spans = torch.nn.functional.pad(values.float(), (0, -width % span)).unflatten(-1, (-1, span))
    scale = (spans.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo().tiny)
    return ((spans / scale).round() * scale).flatten(-2)[..., :width].to(values.dtype)


def _rounders(spec: _core.ModelSpec, rounding: Rounding) -> dict[str, _Rounder]:
    """By the name of a weight."""
    held = {name: codes for name, (codes, _) in spec.quantized_tensors().items()}
    if rounding == "int8":
        held = {name: codes for name, codes in held.items() if name not in ("tokens.weight", "head.weight")}
        return {
            name: functools.partial(round_spans, span=_SPANS[codes]) for name, codes in held.items() if codes in _SPANS
        }
    formats, usual = spec.formats, _core.MatrixFormat(_core.WeightFormat.fp8, fp8_inputs=True)
    return {
        name: round_rows
        for name, codes in held.items()
        if codes == _core.WeightFormat.fp8 and formats.get(format_key(name), usual).fp8_inputs
    }


class RoundedInputs(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Rounds each token's inputs in the products with the weights that `spec` allows that for."""

    def __init__(self, model: torch.nn.Module, spec: _core.ModelSpec, rounding: Rounding) -> None:
        super().__init__()
        self._rounders: dict[int, _Rounder] = {}
        if rounders := _rounders(spec, rounding):
            anatomy = Anatomy(model)
            views = canonical_views(anatomy.family, spec, describe_parameters(anatomy))
            for name, rounder in rounders.items():
                self._rounders[anatomy.weight(views[name].tensor.name).untyped_storage().data_ptr()] = rounder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        place = _PRODUCTS.get(func, len(args))
        if place + 1 < len(args) and (rounder := self._rounders.get(args[place + 1].untyped_storage().data_ptr())):
            args = (*args[:place], rounder(args[place]), *args[place + 1 :])
        return func(*args, **kwargs or {})
