"""The configs of published models, which lie beside the repository, against transformers on the meta device."""

import json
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


@pytest.mark.parametrize("name", supported())
def test_the_plan_has_the_weights_of_transformers_text_model(tmp_path, name):
    config = folder_of(name, tmp_path).config()
    (family, spec), model = describe(config), meta_model(config, torch.bfloat16)
    model.tie_weights()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(TRAINED_BUFFERS)]
    values = sum(
        tensor.numel() for name, tensor in (*model.named_parameters(), *buffers) if not family.is_in_tower(name)
    )
    assert sum(outputs * inputs for outputs, inputs in spec.required_tensors().values()) == values

    (rank,) = plan(tmp_path, "--memory", "80GB", "--dtype", "bfloat16")["ranks"]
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
