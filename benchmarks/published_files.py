"""A 16-bit model's folder in the layouts of published quantised checkpoints, with random codes."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Parts = dict[str, torch.Tensor]


def _bytes(*shape: int, below: int = 256) -> torch.Tensor:
    """One run of random numbers, repeated, which is quick to make."""
    run, count = torch.randint(below, (100_003,), dtype=torch.uint8), math.prod(shape)
    return run.repeat(-(-count // len(run)))[:count].view(shape)


def _words(rows: int, columns: int) -> torch.Tensor:
    return _bytes(rows, 4 * columns).view(torch.int32)


def _fp8(outputs: int, inputs: int) -> Parts:
    scales = torch.full((-(-outputs // 128), -(-inputs // 128)), 1e-4)
    return {"weight": _bytes(outputs, inputs, below=127).view(torch.float8_e4m3fn), "weight_scale_inv": scales}


def _groups(outputs: int, inputs: int) -> Parts:
    groups = -(-inputs // 128)
    return {"qzeros": _words(groups, outputs // 8), "scales": torch.full((groups, outputs), 0.01).half()}


def _awq(outputs: int, inputs: int) -> Parts:
    return {"qweight": _words(inputs, outputs // 8), **_groups(outputs, inputs)}


def _gptq(outputs: int, inputs: int) -> Parts:
    order = torch.arange(inputs, dtype=torch.int32) // 128
    return {"qweight": _words(inputs // 8, outputs), "g_idx": order, **_groups(outputs, inputs)}


def _int4(outputs: int, inputs: int) -> Parts:
    scales = torch.full((outputs, -(-inputs // 128)), 0.01).half()
    return {"weight_packed": _words(outputs, inputs // 8), "weight_scale": scales}


def _nvfp4(outputs: int, inputs: int) -> Parts:
    scales = _bytes(outputs, inputs // 16, below=127).view(torch.float8_e4m3fn)
    return {"weight": _bytes(outputs, inputs // 2), "weight_scale": scales, "weight_scale_2": torch.tensor(1e-4)}


def _mxfp4(outputs: int, inputs: int) -> Parts:
    return {"weight_packed": _bytes(outputs, inputs // 2), "weight_scale": _bytes(outputs, inputs // 32, below=120)}


def _compressed(stored_as: str, kind: str, size: int) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": kind, "strategy": "group", "group_size": size}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


LAYOUTS: dict[str, tuple[Callable[[int, int], Parts], dict[str, Any]]] = {
    "fp8": (_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "int4": (_int4, _compressed("pack-quantized", "int", 128)),
    "AWQ": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 128}),
    "GPTQ": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128}),
    "NVFP4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "MXFP4": (_mxfp4, _compressed("mxfp4-pack-quantized", "float", 32)),
}


def write_published(model: Any, layout: str, folder: Path) -> None:
    """The linear layers of the body are quantised. Stacked experts and the head stay as they are."""
    make, settings = LAYOUTS[layout]
    tensors: Mapping[str, torch.Tensor] = dict(model.named_parameters())
    body, files = set(model.base_model.modules()), Parts()
    for name, tensor in tensors.items():
        path, _, parameter = name.rpartition(".")
        module = model.get_submodule(path)
        if parameter == "weight" and isinstance(module, torch.nn.Linear) and module in body:
            files |= {f"{path}.{part}": values for part, values in make(*tensor.shape).items()}
        else:
            files[name] = tensor.detach()
    folder.mkdir()
    save_file(files, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | {"quantization_config": settings}))
