"""Writes a GPT-2 or a Llama in llama.cpp's format."""

from pathlib import Path

import gguf
import numpy as np

from shardwise import _core, devices
from shardwise.bench.engines.engine import Task
from shardwise.errors import UnsupportedError

_NAMES = {
    "tokens": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "attention_out": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def _describe(writer: gguf.GGUFWriter, spec: _core.ModelSpec) -> None:
    block = spec.attentions[0]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(spec.vocabulary)
    writer.add_context_length(spec.context)
    writer.add_embedding_length(spec.hidden)
    writer.add_feed_forward_length(spec.mlps[0].width)
    writer.add_block_count(len(spec.layers))
    writer.add_head_count(block.heads)
    writer.add_head_count_kv(block.kv_heads)
    writer.add_key_length(block.head_dim)
    writer.add_value_length(block.head_dim)
    if block.rotary.frequencies:
        writer.add_layer_norm_rms_eps(spec.norm_epsilon)
        writer.add_rope_dimension_count(block.head_dim)
        writer.add_rope_freq_base(block.rotary.frequencies[1] ** (-block.head_dim / 2))
    else:
        writer.add_layer_norm_eps(spec.norm_epsilon)


def _stored_type(task: Task, canonical: str, is_vector: bool) -> gguf.GGMLQuantizationType:
    """The same matrices are quantised as in shardwise."""
    name = devices.quantization_name(task.spec.quantization)
    if name is None:
        name = task.dtype.name
    elif task.spec.formats or name not in _TYPES:
        raise UnsupportedError(
            f"llama.cpp has no counterpart of these {name} weights; give llama.cpp:float16 or another type"
        )
    elif not canonical.startswith("layers."):
        name = "int8"
    return gguf.GGMLQuantizationType["F32" if is_vector or canonical.startswith("positions") else _TYPES[name]]


def write_gguf(task: Task, path: Path) -> dict[str, int]:
    """Returns the bytes of each tensor, by the canonical name of its first part."""
    spec, family, sizes = task.spec, task.config.model_type, task.spec.required_tensors()
    if family not in ("gpt2", "llama"):
        raise UnsupportedError(f"--peer llama.cpp is set up for gpt2 and llama, and this is {family}; omit it")

    def read(canonical: str) -> np.ndarray:
        task.tensors[canonical].read_rows(sizes[canonical][0], 0, values := np.empty(sizes[canonical], np.float32))
        return values

    writer = gguf.GGUFWriter(path, family, use_temp_file=True)
    _describe(writer, spec)
    head_dim = spec.attentions[0].head_dim
    written = {}
    for canonical in sizes:
        *layer, role, parameter = canonical.split(".")
        name, values = _NAMES[role], read(canonical)
        if family == "gpt2" and role in ("key", "value"):
            continue
        if family == "gpt2" and role == "query":
            name = "attn_qkv"
            values = np.concatenate([read(canonical.replace(role, part)) for part in ("query", "key", "value")])
        elif role in ("query", "key"):  # llama.cpp rotates neighbours together.
            values = values.reshape(-1, 2, head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        is_vector = values.shape[1] == 1
        stored = _stored_type(task, canonical, is_vector)
        if not is_vector and values.shape[1] % gguf.GGML_QUANT_SIZES[stored][0] != 0:
            raise UnsupportedError(f"llama.cpp cannot store rows of {values.shape[1]} as {stored.name}; omit that peer")
        data = gguf.quantize(values.ravel() if is_vector else values, stored)
        writer.add_tensor(".".join([*(["blk", layer[1]] if layer else []), name, parameter]), data, raw_dtype=stored)
        written[canonical] = data.nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return written
