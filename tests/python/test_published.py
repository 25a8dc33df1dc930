"""The configs of published models, which lie beside the repository, against transformers on the meta device."""

import json
import re
from pathlib import Path

import pytest
import torch

import needs
from reference import TRAINED_BUFFERS, meta_model, require_transformers_5, require_type
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import ModelFolder, make_config
from shardwise.compat.equivalence.verdict import Equivalent, examine
from shardwise.families import ALIASES, MODEL_TYPES, describe
from shardwise.families.layers import keep_layers
from test_plan import plan

CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
pytestmark = pytest.mark.skipif(
    not CONFIGS.is_dir(), reason=needs.lacking("samples", "published configs are not beside the repository")
)

ATTENTION, EXPERTS, MLP = r"self_attn\.\w+_proj", r"\.experts\.", r"mlp\.(gate|up|down)_proj"
PROJECTIONS = r"_proj(\.weight)?$|_proj_with"
NOT_LATENT = rf"^(?!.*kv_b_proj).*({PROJECTIONS})"  # The engine holds that one in 16 bits.
IN_MIXED = {r"linear_attn\.(in_proj_(qkv|z)|out_proj)|" + ATTENTION: 8, r"lm_head|mlp\..*_proj": 4.5}
# By the end of a model's name: the bits that we store for each weight of the matrices that its publisher quantised.
QUANTISED = {
    r"MiniMax-M2\.\d|Qwen3-.*B-FP8|-DeepSeek-(R1|V3)|K2-Instruct": {NOT_LATENT: 8.25},
    r"PerTensor|Instruct-FP8|Nemotron.*-FP8": {NOT_LATENT: 8},
    r"Kimi-K2\.5": {EXPERTS: 4.5},
    r"ai--DeepSeek-V3\.2|GLM-5.*-FP8": {NOT_LATENT: 8.25, r"indexer\.w[qk]": 8.25},
    r"GLM-5-NVFP4": {r"mlp\..*_proj": 4.5},
    r"GLM-5\.\d-NVFP4": {EXPERTS: 4.5},
    r"V3\.\d-NVFP4": {r"o_proj|mlp\..*_proj": 4.5},
    r"K2\.5-NVFP4": {r"mlp\..*_proj": 4.5},
    r"31B-IT-NVFP4": {MLP: 4.5},
    r"(26B-A4B|K2\.6|Code|M2\.\d|Qwen3\.5-.*)-NVFP4": {EXPERTS: 4.5},
    r"Nano-30B-A3B-NVFP4": {r"experts\.|layers\.(?!(4|11|18|25|32|41)\.)\d+\.mixer\.(in|out)_proj": 4.5},
    r"(A12B|A55B|A22B)-NVFP4": {NOT_LATENT: 4.5},
    r"Lightning.*": {r"mixer\.(in|out)_proj": 8, r"experts\.|lm_head": 4.5},
    r"Qwen3\.6-.*": IN_MIXED,
    r"V4-(Flash|Pro)": {EXPERTS: 4.25, PROJECTIONS: 8.25},
    r"V4-.*-NVFP4": {EXPERTS: 4.5, PROJECTIONS: 8.25},
    r"gpt-oss-.*": {EXPERTS + r"\w+_proj$": 4.25},
}


def unquantised(name):
    fields = json.loads((CONFIGS / name / "config.json").read_text())
    for part in (fields, fields.get("text_config", {})):
        part.pop("quantization_config", None)
    return fields


def supported():
    names = sorted(path.parent.name for path in CONFIGS.glob("*/config.json"))
    return [name for name in names if unquantised(name)["model_type"] in MODEL_TYPES] or ["none"]


def folder_of(name, path):
    fields = unquantised(name)
    require_transformers_5("cannot build some of these models")
    require_type(ALIASES.get(fields["model_type"], fields["model_type"]))
    (path / "config.json").write_text(json.dumps(fields))
    return ModelFolder(path)


def depth(name):
    fields = unquantised(name)
    return fields.get("text_config", fields).get("num_hidden_layers", 0)


def is_quantised(name):
    folder = CONFIGS / name
    return "quantization_config" in (folder / "config.json").read_text() or any(folder.glob("hf_quant_config.*"))


def quantised_bytes(name, parameters):
    """None if the model is not quantised."""
    if not is_quantised(name):
        return None
    (bits,) = (rules for ending, rules in QUANTISED.items() if re.search(f"({ending})$", name))

    def bits_of(key, tensor):
        return next((each for pattern, each in bits.items() if tensor.ndim > 1 and re.search(pattern, key)), 16)

    return sum(tensor.numel() * bits_of(key, tensor) / 8 for key, tensor in parameters)


def pytest_generate_tests(metafunc):
    """Without --exhaustive, the shallowest quantised model of each type and the shallowest other. Some take seconds."""
    if "published" not in metafunc.fixturenames:
        return
    names = supported()
    if CONFIGS.is_dir() and not metafunc.config.getoption("exhaustive"):
        deepest_first = sorted(names, key=depth, reverse=True)
        names = sorted({(unquantised(name)["model_type"], is_quantised(name)): name for name in deepest_first}.values())
    metafunc.parametrize("published", names)


def test_the_plan_has_the_weights_of_transformers_text_model(tmp_path, published):
    config = folder_of(published, tmp_path).config()
    (family, spec), model = describe(config), meta_model(config, torch.bfloat16)
    model.tie_weights()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith((*TRAINED_BUFFERS, "tid2eid"))]
    parameters = [(key, t) for key, t in (*model.named_parameters(), *buffers) if not family.is_in_tower(key)]
    values = sum(tensor.numel() for _, tensor in parameters)
    assert sum(outputs * inputs for outputs, inputs in spec.required_tensors().values()) == values

    (rank,) = plan(CONFIGS / published, "--memory", "80GB", "--dtype", "bfloat16")["ranks"]
    if size := quantised_bytes(published, parameters):
        assert size <= rank["weights"] <= size * 1.007  # A float32 for each row adds up to 0.6% to narrow experts.
    else:
        assert 2 * values <= rank["weights"] <= 2 * values * 1.002  # Padding, and vectors in float32.


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ("gemma-4-31b", "nvidia--Gemma-4-31B-IT-NVFP4"),
        ("gpt-oss-20b", "openai--gpt-oss-20b"),
        ("qwen3.5-35b-a3b-half", "Qwen--Qwen3.5-35B-A3B"),
        ("nemotron-3-nano-half", "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ],
)
def test_a_built_in_shape_is_the_published_model(tmp_path, shape, name):
    config = folder_of(name, tmp_path).config()
    keep_layers(config, range(config.num_hidden_layers // (2 if shape.endswith("half") else 1)))
    assert not describe(make_config(*SHAPES[shape]))[1].first_difference(describe(config)[1])


@pytest.mark.parametrize(
    "name",
    [
        "MiniMaxAI--MiniMax-M2.5",
        "Qwen--Qwen3-VL-30B-A3B-Instruct",
        "Qwen--Qwen3.5-35B-A3B",
        "google--gemma-4-26B-A4B",
        "meta-llama--Llama-4-Scout-17B-16E-Instruct",
        "moonshotai--Kimi-K2.5",
        "deepseek-ai--DeepSeek-V3",
        "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
        "openai--gpt-oss-20b",
    ],
)
def test_init_inference_takes_the_engine_at_published_sizes(tmp_path, name):
    verdict = examine(meta_model(folder_of(name, tmp_path).whole_config(), torch.bfloat16))
    assert isinstance(verdict, Equivalent), verdict
