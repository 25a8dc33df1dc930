"""What a quantisation config alone says: which modules are in which format, and what is refused."""

import json

import pytest

import shardwise
from reference import config_of
from shardwise import _core
from shardwise.checkpoints.folder import ModelFolder

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
ATTENTION, MLP = {"query", "key", "value", "attention_out"}, {"gate", "up", "down"}


def compressed(weights=INT4, targets=("Linear",), **fields):
    groups = {"group_0": {"targets": targets, "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, **fields}


def formats(folder, settings, case="llama-256", **fields):
    config = config_of(case).to_dict() | {"quantization_config": settings, **fields}
    (folder / "config.json").write_text(json.dumps(config))
    return ModelFolder(folder).describe(_core.WeightFormat.dense)[1].formats


@pytest.mark.parametrize(
    ("settings", "roles"),
    [
        (FP8, ATTENTION | MLP),
        (FP8 | {"modules_to_not_convert": ["gate", "proj", "model.layers.11"]}, ATTENTION | MLP),
        (FP8 | {"modules_to_not_convert": ["self_attn"]}, MLP),
        (FP8 | {"ignored_layers": ["model.layers.1.mlp.down_proj"]}, ATTENTION | {"gate", "up"}),
        (AWQ | {"modules_to_not_convert": ["model.layers.1."]}, set()),
        (GPTQ | {"lm_head": True, "dynamic": {"-:.*attn.*": {}}}, MLP | {"head"}),
        (compressed(), ATTENTION | MLP | {"head"}),
        (compressed(sparsity_config={"format": "dense", "global_sparsity": 14.3}), ATTENTION | MLP | {"head"}),
        (compressed(ignore=["lm_head", "re:.*mlp.*"]), ATTENTION),
        (compressed(targets=[r"re:.*\.[qk]_proj"]), {"query", "key"}),
        (compressed(config_groups=None, kv_cache_scheme={"num_bits": 8}), set()),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn"]}, MLP),
        ({"quant_algo": "FP8", "exclude_modules": ["*.mlp*"]}, ATTENTION),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "FP8"}}}, {"head"}),
    ],
)
def test_lists_of_modules(tmp_path, settings, roles):
    keys = formats(tmp_path, settings, tie_word_embeddings=False)
    assert {key.removeprefix("layers.1.") for key in keys if key.startswith(("layers.1.", "head"))} == roles


@pytest.mark.parametrize(
    ("settings", "dtype", "expected"),
    [
        (FP8, "float16", ("fp8", 128, True)),
        (FP8 | {"weight_block_size": None}, "float16", ("fp8", 0, True)),
        (FP8 | {"weight_block_size": [1, 192]}, "float16", ("fp8", 64, True)),
        (GPTQ | {"group_size": -1, "bits": 8}, "float16", ("affine_int8", 0, False)),
        (compressed(), "float16", ("affine_int4", 32, False)),
        (compressed(), "bfloat16", ("int4", 0, False)),
        (compressed({"num_bits": 8, "type": "float", "strategy": "channel"}), "float16", ("fp8", 0, False)),
    ],
)
def test_a_scheme_becomes_the_smallest_format_that_holds_it(tmp_path, settings, dtype, expected):
    held = formats(tmp_path, settings, dtype=dtype)["layers.0.down"]
    assert (held.codes.name, held.group, held.fp8_inputs) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (compressed(config_groups="all"), "config_groups='all'"),
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ({"quant_method": "nvfp4"}, "quant_method='nvfp4'"),
        ({"quant_method": "x" * 9999}, r"xxx\.\.\., which"),
        ({"load_in_4bit": True}, "quant_method=None"),
        (FP8 | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (FP8 | {"weight_block_size": [1, 32]}, r"weight_block_size=\[1, 32\]"),
        (FP8 | {"weight_block_size": 128}, "weight_block_size=128"),
        (FP8 | {"modules_to_not_convert": "lm_head"}, "modules_to_not_convert='lm_head'"),
        (AWQ | {"version": "gemv"}, "version='gemv'"),
        (AWQ | {"bits": 8}, "bits=8"),
        (AWQ | {"zero_point": False}, "zero_point=False"),
        (AWQ | {"group_size": 16}, "group_size=16"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format='gptq_v2'"),
        (GPTQ | {"dynamic": {"+:.*up": {"bits": 2}}}, r"dynamic\.\+:\.\*up\.bits=2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, r"a pattern in quantization_config='\('"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size=32"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale=True"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "a.quant_algo='MXFP8'"),
        (compressed(format="mxfp8-quantized"), "format='mxfp8-quantized'"),
        (compressed(format="dense"), "format='dense'"),
        (compressed(format="int-quantized"), "weights.num_bits=4"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format='sparse-24-bitmask'"),
        (compressed(moe_sparsity_config={"method": "prune", "num_experts": [3]}), "moe_sparsity_config="),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config="),
        (compressed(INT4 | {"num_bits": 3}), "group_0.weights.num_bits=3"),
        (compressed(INT4 | {"strategy": "token"}), "strategy='token'"),
        (compressed(FP4 | {"symmetric": False}), "symmetric=False"),
        (compressed(FP4 | {"group_size": 64}), "group_size=64"),
    ],
)
def test_a_variant_that_we_do_not_run_is_refused_by_its_key(tmp_path, settings, message):
    with pytest.raises(shardwise.Error, match=message) as refusal:
        formats(tmp_path, settings)
    assert "\n" not in str(refusal.value)
    assert len(str(refusal.value)) < 330
