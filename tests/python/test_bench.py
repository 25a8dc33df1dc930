"""`shardwise bench`: its arithmetic, and that the peers run the same model."""

import contextlib
import json
import math
import shutil

import gguf
import pytest

import needs
import shardwise
from reference import require_type
from shardwise import _core
from shardwise.bench.engines import Contestant
from shardwise.bench.engines.cublas import layer_shapes
from shardwise.bench.engines.engine import Task
from shardwise.bench.engines.gguf_file import write_gguf
from shardwise.bench.formats import set_format
from shardwise.bench.shapes import SHAPES
from shardwise.bench.work import linear_weight_bytes
from shardwise.checkpoints.folder import ModelFolder, make_config
from shardwise.families import describe
from test_cli import run


def test_each_workload_and_engine_is_reported(reference, device):
    flags = ["--device", device, "--tp", "2", "--prompt-tokens", "8", "--batch", "1", "--batch", "3", "--json"]
    flags += ["--repeats", "1"]
    peers = ["--peer", "transformers", "--peer", "shardwise:tp=1:bfloat16"]
    rows = json.loads(run("bench", str(reference("gpt2-vocabulary").folder), *flags, *peers).stdout)
    assert [(row["workload"]["batch"], row["dtype"]) for row in rows] == [
        (batch, dtype) for batch in (1, 3) for dtype in ("float32", "float32", "bfloat16")
    ]
    assert [row["description"].split()[0] for row in rows[:3]] == ["2", "transformers", "1"]
    layers, head, attention = 2 * 12 * 32 * 32, 20011 * 32, 2 * 36 * 2 * 32
    for row in rows:
        assert row["linear_weight_bytes"] == (4 if row["dtype"] == "float32" else 2) * (layers + head)
        assert row["prefill_operations"] == 2 * row["workload"]["batch"] * (8 * layers + head + attention)
        rate = 1000 * row["linear_weight_bytes"] / row["step_ms"]["median"]
        assert row["read_share"] == pytest.approx(rate / row["ceilings"]["read_bytes_per_second"])
        assert row["step_ms"]["least"] <= row["step_ms"]["median"] <= row["step_ms"]["most"]
        assert (row["arithmetic_share"] is None) == (device != "cpu")


def test_a_peer_states_its_whole_split(reference, device):
    flags = ["--device", device, "--pp", "2", "--prompt-tokens", "8", "--new-tokens", "1", "--repeats", "1", "--json"]
    peers = ["--peer", "shardwise:tp=2", "--peer", "shardwise:tp=2:pp=2", "--peer", "shardwise:bfloat16"]
    rows = json.loads(run("bench", str(reference("gpt2").folder), *flags, *peers).stdout)
    splits = [(row["description"].split()[0], "stages" in row["description"]) for row in rows]
    assert splits == [("2", True), ("2", False), ("4", True), ("2", True)]


def test_random_weights_need_only_a_config(reference, device, tmp_path):
    shutil.copy(reference("gpt2").folder / "config.json", tmp_path)
    flags = ["--random-weights", "--device", device, "--dtype", "bfloat16", "--new-tokens", "1", "--repeats", "1"]
    table = run("bench", str(tmp_path), *flags).stdout
    assert all(word in table for word in ("first token", "step", "ceiling", "bfloat16"))


def test_each_published_format_gets_random_codes(reference, device):
    bits = {"awq": 4.25, "fp8-block": 8.25, "fp8-row": 8, "gptq": 4.25, "nvfp4": 4.5, "mxfp4": 4.25, "float16": 16}
    flags = ["--device", device, "--dtype", "float16", "--prompt-tokens", "8", "--new-tokens", "1", "--repeats", "1"]
    peers = [f"--peer=shardwise:{name}" for name in list(bits)[1:]]
    rows = json.loads(
        run("bench", str(reference("llama-256").folder), *flags, "--quantize=awq", *peers, "--json").stdout
    )
    sizes = describe(reference("llama-256").model.config)[1].required_tensors()
    matrices = [size for name, size in sizes.items() if name.startswith("layers.") and size[1] > 1]
    values, outputs, head = sum(map(math.prod, matrices)), sum(size[0] for size in matrices), sizes["tokens.weight"]
    for row, (name, each) in zip(rows, bits.items(), strict=True):
        row_scales = 4 * outputs * (name in ("fp8-row", "nvfp4"))
        assert row["linear_weight_bytes"] == values * each / 8 + row_scales + 2 * math.prod(head), name
        assert ("random codes" in row["description"]) == (name != "float16")


def test_gpt_oss_gets_mxfp4_only_for_its_experts():
    require_type("gpt_oss")
    family, spec = describe(make_config(*SHAPES["gpt-oss-20b"]))
    set_format(family, spec, "mxfp4")
    assert {key.split(".", 2)[2] for key in spec.formats} == {"experts.gate", "experts.up", "experts.down"}


@pytest.mark.parametrize("case", ["gpt2-head_64", "llama-256"])
@pytest.mark.parametrize("peer", ["shardwise:reproducible", "transformers", "llama.cpp", "ctranslate2"])
def test_peers_generate_the_references_tokens(reference, peer, case):
    try:
        contestant = Contestant.read(peer)
    except ImportError as error:
        needs.skip("peers", str(error))
    source, folder = reference(case), ModelFolder(reference(case).folder)
    family, spec = describe(folder.config())
    tensors, prompts = folder.tensors(family, spec), [source.prompt(9, seed) for seed in range(3)]
    task = Task(folder.config(), spec, tensors, _core.DType.float32, {"device": "cpu"}, "cpu", 2, batch=3, length=15)
    with contextlib.ExitStack() as stack:
        generate, expected = (
            contestant.start(task, stack).generate,
            [source.generate(p, max_new_tokens=6) for p in prompts],
        )
        assert [generate(prompts, 6), generate(prompts[:1], 1)] == [expected, [expected[0][:1]]]


@pytest.mark.parametrize(
    ("quantize", "layers", "tokens"), [("dense", "F16", "F16"), ("int8", "Q8_0", "Q8_0"), ("int4", "Q4_0", "Q8_0")]
)
def test_llama_cpp_gets_the_same_matrices_quantised(reference, tmp_path, quantize, layers, tokens):
    folder = ModelFolder(reference("llama-256").folder)
    family, spec = describe(folder.config())
    tensors, spec.quantization = folder.tensors(family, spec), _core.WeightFormat[quantize]
    task = Task(folder.config(), spec, tensors, _core.DType.float16, {}, "cpu", 1, batch=1, length=2)
    write_gguf(task, tmp_path / "model.gguf")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert [types[f"{name}.weight"] for name in ("blk.0.attn_q", "token_embd", "output_norm")] == [
        layers,
        tokens,
        "F32",
    ]


@pytest.mark.parametrize(
    ("shape", "products"), [("llama-3-8b", 4 * 32), ("qwen3.5-9b", 4 * 32), ("gemma-4-31b", 4 * 60)]
)
def test_the_bare_products_are_the_models(shape, products):
    _, spec = describe(make_config(*SHAPES[shape]))
    assert len(layer_shapes(spec)) == products
    weights = sum(map(math.prod, layer_shapes(spec))) + spec.vocabulary * spec.embedding
    assert 2 * weights == linear_weight_bytes(spec, _core.DType.float16)


def test_the_peers_of_a_gpu(reference, gpu):
    flags = ["--device", gpu, "--prompt-tokens", "8", "--peer", "cublas", "--peer", "transformers:compiled", "--json"]
    rows = json.loads(run("bench", str(reference("llama").folder), *flags).stdout)
    assert "products alone" in rows[1]["description"]
    assert "static cache" in rows[2]["description"]
    assert all(row["step_ms"]["median"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("vllm", "vllm is unknown"),
        ("transformers:tp=2", "has 'tp=2'"),
        ("cublas", "needs a GPU"),
        ("transformers:compiled", "needs a GPU"),
    ],
)
def test_refused_peers(reference, label, message):
    with pytest.raises(shardwise.Error, match=message):
        run("bench", str(reference("gpt2").folder), "--device", "cpu", "--peer", label)


GIGABYTES = {
    "gpt-2": 0.247,
    "opt-125m": 0.247,
    "gpt-neo-1.3b": 2.622,
    "gpt-neo-2.7b": 5.290,
    "gpt-j-6b": 11.687,
    "llama-3-8b": 15.009,
    "llama-3.2-1b": 2.471,
    "qwen3-8b": 15.136,
    "gemma-2-9b": 18.482,
    "falcon-7b": 13.843,
    "mixtral-8x7b-half": 12.880,
    "qwen3-30b-a3b-half": 3.353,
    "qwen3.5-9b": 15.871,
    "gemma-4-31b": 61.392,
    "gpt-oss-20b": 7.214,
    "qwen3.5-35b-a3b-half": 3.454,
    "glm-4.7-flash-half": 3.981,
    "nemotron-3-nano-half": 3.538,
    "qwen4-35b-a3b-half": 3.934,
    "kimi-linear-half": 3.597,
    "glm-5-four-layers": 5.799,
    "deepseek-v4-flash-tenth": 3.432,
    "qwen3.5-0.8b": 1.504,
    "lfm2-1.2b": 2.340,
}


@pytest.mark.parametrize("shape", [name for name in SHAPES if not name.endswith("-small")])
def test_built_in_shapes_have_the_real_models_sizes(shape):
    _, spec = describe(make_config(*SHAPES[shape]))
    assert linear_weight_bytes(spec, _core.DType.float16) / 1e9 == pytest.approx(GIGABYTES[shape], abs=5e-4)


@pytest.mark.parametrize(
    "case",
    [
        "qwen3_5_moe",
        "gemma4-everything",
        "gpt_oss",
        "deepseek_v3",
        "nemotron_h",
        "lfm2",
        "qwen4_moe",
        "kimi_linear",
        "deepseek_v4",
    ],
)
def test_random_weights_run_every_kind_of_block(reference, device, tmp_path, case):
    """The engine refuses logits that are not finite."""
    shutil.copy(reference(case).folder / "config.json", tmp_path)
    flags = ["--random-weights", "--device", device, "--dtype", "float16", "--prompt-tokens", "70", "--new-tokens", "1"]
    (row,) = json.loads(run("bench", str(tmp_path), *flags, "--repeats", "1", "--json").stdout)
    assert row["prefill_operations"] > 69 * (row["linear_weight_bytes"] - 2 * 131 * 48) > 0
