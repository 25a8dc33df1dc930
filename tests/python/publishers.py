"""Writes tiny quantised checkpoints. compressed-tensors quantises, packs and expands every one of them.

Other methods' files are its codes and scales in their layouts, which test_publishers.py checks.
"""

import copy
import importlib.util
import json
import re
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import load_file, save_file

import needs
from cases import fields_of
from reference import Reference, attention_of, randomised, require_type

_TABLES = re.compile(r"embed(?!d?_?out)|wte|wpe")
_FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def require_library():
    if importlib.util.find_spec("compressed_tensors") is None:
        needs.skip("writers", "compressed-tensors is not installed")


def _fp8(strategy, inputs=_FP8_INPUTS, **fields):
    return {"weights": {"num_bits": 8, "type": "float", "strategy": strategy, **fields}, "input_activations": inputs}


def _integers(bits, strategy="group", symmetric=False, inputs=None, **fields):
    weights = {"num_bits": bits, "type": "int", "strategy": strategy, "symmetric": symmetric, **fields}
    return {"weights": weights, "input_activations": inputs}


def _fp4(strategy, size, scales):
    weights = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": size}
    return {"weights": weights | {"scale_dtype": scales, "zp_dtype": scales}}


_INT8_INPUTS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
_NVFP4, _MXFP4 = _fp4("tensor_group", 16, torch.float8_e4m3fn), _fp4("group", 32, torch.uint8)


@dataclass(frozen=True)
class Form:
    method: str
    scheme: dict  # In the terms of compressed-tensors.
    held_as: str
    scales: torch.dtype = torch.float32
    of_attention: dict | None = None  # A second scheme, for q, k and the output projection.
    takes_head: bool = False


FORMS = {
    "ct-fp8-tensor": Form("ct", _fp8("tensor", None), "fp8"),
    "ct-fp8-channel": Form("ct", _fp8("channel"), "fp8", torch.bfloat16, takes_head=True),
    "ct-fp8-block": Form("ct", _fp8("block", block_structure=[24, 128]), "fp8"),
    "ct-int8": Form("ct", _integers(8, "channel", True, _INT8_INPUTS), "affine_int8", torch.bfloat16),
    "ct-int8-zeros": Form("ct", _integers(8, "channel", inputs=_INT8_INPUTS), "affine_int8", torch.float16),
    "ct-int8-packed": Form("ct", _integers(8, group_size=32), "affine_int8", torch.float16),
    "ct-int4-channel": Form("ct", _integers(4, "channel"), "affine_int4", torch.float16),
    "ct-int4-96": Form("ct", _integers(4, group_size=96), "affine_int4"),
    "ct-int4-32": Form("ct", _integers(4, symmetric=True, group_size=32), "int4", torch.bfloat16, takes_head=True),
    "ct-nvfp4": Form("ct", _NVFP4, "nvfp4"),
    "ct-mxfp4": Form("ct", _MXFP4, "mxfp4", torch.bfloat16),
    "ct-mixed": Form("ct", _integers(4, group_size=128), "affine_int4", torch.float16, _fp8("channel")),
    "fp8-block": Form("fp8", _fp8("block", block_structure=[128, 128]), "fp8"),
    "fp8-tensor": Form("fp8", _fp8("tensor"), "fp8", torch.bfloat16),
    "modelopt-fp8": Form("modelopt", _fp8("tensor"), "fp8"),
    "modelopt-nvfp4": Form("modelopt", _NVFP4, "nvfp4"),
    "modelopt-mixed": Form("modelopt", _NVFP4, "nvfp4", of_attention=_fp8("tensor"), takes_head=True),
    "mxfp4": Form("mxfp4", _MXFP4, "mxfp4", torch.bfloat16),
    "awq": Form("awq", _integers(4, group_size=128), "affine_int4", torch.float16),
    "awq-32": Form("awq", _integers(4, group_size=32), "affine_int4", torch.float16),
    "gptq": Form("gptq", _integers(4, symmetric=True, group_size=128), "affine_int4", torch.float16),
    "gptq-32": Form("gptq", _integers(4, group_size=32), "affine_int4", torch.float16, takes_head=True),
    "gptq-8": Form("gptq", _integers(8, "channel"), "affine_int8", torch.float16),
    "gptq_v2": Form("gptq_v2", _integers(4, group_size=64), "affine_int4", torch.float16),
}


def wide_model(case, **sizes):
    """By default wide enough for several groups in each row, and for a ragged last block."""
    model_type, fields = fields_of(case)
    require_type(model_type)
    wider = {key: round(fields[key] / 40) * 96 for key in ("hidden_size", "n_embd", "d_model") if key in fields}
    wider |= {key: 160 for key in fields if key.endswith(("intermediate_size", "ffn_dim"))}
    wider |= {key: 5 for key in ("num_experts",) if fields.get(key, 0) > 12}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields) | wider | sizes)
    return randomised(transformers.AutoModelForCausalLM.from_config(config, **attention_of(config)))


def _extremes(weight, arguments):
    """The least and the greatest value that each scale covers."""
    if arguments.strategy == "tensor":
        return weight.min().reshape(1), weight.max().reshape(1)
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def _expand(layer):
    """In float32, where the library would take the type of the scales, or bfloat16."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    scheme, parts = layer.quantization_scheme, dict(layer.state_dict())
    compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    if (scheme.weights.type, scheme.weights.num_bits) != ("float", 4):
        return compressor.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, scheme)["weight"]
    codes = unpack_fp4_from_uint8(parts["weight_packed"], layer.out_features, layer.in_features).float()
    scales = compressor._decompress_scale(parts["weight_scale"], torch.float32)
    return dequantize(codes, scales, args=scheme.weights, global_scale=parts.get("weight_global_scale"))


def _holder(weights, dtype):
    """A tree of modules with these names."""
    root = torch.nn.Module()
    for name, weight in weights.items():
        *path, last = name.split(".")
        owner = root
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, torch.nn.Module())
            owner = getattr(owner, step)
        owner.add_module(last, layer := torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
        layer.weight = torch.nn.Parameter(weight.to(dtype).contiguous(), requires_grad=False)
    return root


def compress(weights, form, folder):
    """Each quantised module's tensors and expanded weight. The library adds its config to the folder's."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {"group_0": {"targets": ["Linear"], **form.scheme}}
    if form.of_attention:
        groups["group_1"] = {"targets": [r"re:.*attn\.[qko]_proj$"], **form.of_attention}
    size = form.scheme["weights"].get("group_size", 1)
    ignore = [name for name, w in weights.items() if w.shape[1] % size or ("lm_head" in name and not form.takes_head)]
    holder = _holder(weights, form.scales)
    apply_quantization_config(holder, QuantizationConfig(config_groups=copy.deepcopy(groups), ignore=ignore))
    layers = {name: layer for name, layer in holder.named_modules() if hasattr(layer, "quantization_scheme")}
    for layer in layers.values():
        arguments, factor = layer.quantization_scheme.weights, None
        if arguments.strategy == "tensor_group":
            layer.weight_global_scale.data = factor = generate_gparam(layer.weight.min(), layer.weight.max())
        scale, zero = calculate_qparams(*_extremes(layer.weight, arguments), arguments, global_scale=factor)
        layer.weight_scale.data.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(holder)
    compressor.compress_model(holder)
    compressor.update_config(folder)
    parts = {name: dict(layer.state_dict()) for name, layer in layers.items()}
    return parts, {name: _expand(layer) for name, layer in layers.items()}


def pack_words(codes, bits, order=None):
    """Unsigned codes along the last axis, lowest bits first."""
    each = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % each)).unflatten(-1, (-1, each))
    return (codes[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def transposed_integers(parts, form):
    """AWQ's or GPTQ's tensors."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    bits, scales = form.scheme["weights"]["num_bits"], parts["weight_scale"]
    middle = 1 << (bits - 1)
    codes = unpack_from_int32(parts["weight_packed"], bits, parts["weight_shape"]).long() + middle
    zeros = torch.full(scales.shape, middle)
    if "weight_zero_point" in parts:
        zeros += unpack_from_int32(parts["weight_zero_point"], bits, scales.shape, packed_dim=0)
    if form.method == "awq":
        packed = {"qweight": pack_words(codes.T, 4, _AWQ_ORDER), "qzeros": pack_words(zeros.T, 4, _AWQ_ORDER)}
        return packed | {"scales": scales.T}
    ones = pack_words(torch.ones(32 // bits), bits) if form.method == "gptq" else 0
    groups = torch.arange(codes.shape[1], dtype=torch.int32) // (codes.shape[1] // scales.shape[1])
    packed = {"qweight": pack_words(codes, bits).T, "qzeros": pack_words(zeros.T, bits) - ones}
    return packed | {"scales": scales.T, "g_idx": groups}


def in_layout(parts, form):
    """One module's tensors, as the form's method names and packs them."""
    scale = parts["weight_scale"]
    if form.method == "ct":
        return parts
    if form.method == "fp8" and scale.ndim == 2:
        return {"weight": parts["weight"], "weight_scale_inv": scale}
    if form.method == "fp8":
        return {"weight": parts["weight"], "weight_scale_inv": scale[0], "activation_scale": torch.tensor(3.0)}
    if form.method == "mxfp4":
        return {"blocks": parts["weight_packed"].unflatten(1, (-1, 16)), "scales": scale}
    if form.method != "modelopt":
        return transposed_integers(parts, form)
    if "weight" in parts:
        return {"weight": parts["weight"], "weight_scale": scale[0], "input_scale": torch.tensor(3.0)}
    factors = {"weight_scale_2": 1 / parts["weight_global_scale"][0], "input_scale": torch.tensor(3.0)}
    return {"weight": parts["weight_packed"], "weight_scale": scale, **factors}


def _settings(form, parts, skipped):
    weights = form.scheme["weights"]
    sizes = {"bits": weights["num_bits"], "group_size": weights.get("group_size", -1)}
    if form.method == "modelopt":
        kinds = {name: {"quant_algo": "FP8" if "weight" in own else "NVFP4"} for name, own in parts.items()}
        mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": kinds}
        return (mixed if form.of_attention else next(iter(kinds.values()))) | {"exclude_modules": skipped}
    gptq = {"quant_method": "gptq", "checkpoint_format": form.method, "sym": weights.get("symmetric"), **sizes}
    return {
        "fp8": {"quant_method": "fp8", "weight_block_size": weights.get("block_structure")},
        "mxfp4": {"quant_method": "mxfp4"},
        "awq": {"quant_method": "awq", "version": "GEMM", "zero_point": True, **sizes},
    }.get(form.method, gptq | {"desc_act": True, "lm_head": form.takes_head}) | {"modules_to_not_convert": skipped}


def _matrices(tensors, form, config):
    """Views [outputs, inputs] by module, and for each stack of experts that stays one whether it is transposed."""
    matrices, stacks = {}, {}
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim == 2 and not _TABLES.search(name) and form.method != "mxfp4":
            is_conv1d = config.model_type == "gpt2" and ".h." in name
            matrices[name.removesuffix(".weight")] = tensor.T if is_conv1d else tensor
        elif tensor.ndim == 3 and name.endswith("_proj"):
            transposed = tensor.shape[1 if "gate_up" in name else 2] == config.hidden_size
            experts, (path, _, last) = tensor.mT if transposed else tensor, name.rpartition(".")
            if form.method in ("fp8", "modelopt", "mxfp4"):
                stacks[name] = transposed and form.method != "mxfp4"
                matrices |= {f"{name}.{index}": expert for index, expert in enumerate(experts)}
            elif config.model_type != "gpt_oss":
                names = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
                for index, expert in enumerate(experts):
                    matrices |= {f"{path}.{index}.{n}": m for n, m in zip(names, expert.chunk(len(names)), strict=True)}
    return matrices, stacks


def _stacked(name, experts, transposed):
    tensors = {}
    for part in experts[0]:
        stack = torch.stack([expert[part] for expert in experts])
        own = name if part == "weight" else f"{name}_{part.replace('weight_scale_inv', 'scale_inv')}"
        tensors[own] = stack.mT if transposed and stack.ndim == 3 else stack
    return tensors


def save_tensors(tensors, folder):
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")


def publish(model, form_name, root):
    """The folder of a quantised checkpoint, with transformers' model of its expanded weights, which lie beside it."""
    require_library()
    form, folder, dense = FORMS[form_name], root / "quantised", root / "expanded"
    model.save_pretrained(dense)
    model.config.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(dense / "model.safetensors").items()}
    matrices, stacks = _matrices(tensors, form, model.config.get_text_config())
    parts, expanded = compress(matrices, form, folder)
    for name, values in expanded.items():
        matrices[name].copy_(values)
    save_tensors(tensors, dense)

    replaced = {matrices[name].untyped_storage().data_ptr() for name in parts}
    files = {name: t for name, t in tensors.items() if t.untyped_storage().data_ptr() not in replaced}
    own = {name: in_layout(each, form) for name, each in parts.items()}
    for name, transposed in stacks.items():
        if f"{name}.0" in own:
            files |= _stacked(name, [own.pop(f"{name}.{index}") for index in range(len(tensors[name]))], transposed)
    save_tensors(files | {f"{name}.{part}": t for name, each in own.items() for part, t in each.items()}, folder)

    if form.method != "ct":
        settings = _settings(form, parts, [name for name in matrices if name not in parts])
        config = json.loads((dense / "config.json").read_text())
        if form.method == "modelopt":
            (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        else:
            config["quantization_config"] = settings
        (folder / "config.json").write_text(json.dumps(config))
    return Reference(type(model).from_pretrained(dense, **attention_of(model.config)).eval(), folder)
