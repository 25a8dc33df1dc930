"""Gemma 3 with a vision tower runs as its text model."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from typer.testing import CliRunner

import shardwise
from cases import fields_of
from reference import TOLERANCE, Reference, error
from shardwise.cli import app
from shardwise.errors import ConfigError

PROMPT = list(range(3, 40))


@pytest.fixture(scope="module")
def wrapper(reference, tmp_path_factory):
    """Its text config has a cap on the logits, which the wrapper's head does not apply."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=fields_of("gemma3_text")[1],
        vision_config=sizes | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=1,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.model.language_model.load_state_dict(reference("gemma3_text").model.model.state_dict())
    return Reference.saved(model, tmp_path_factory.mktemp("gemma3"))


def expected(wrapper):
    with torch.no_grad():
        return wrapper.model(torch.tensor([PROMPT])).logits[0]


@pytest.mark.parametrize("prefix", [None, "language_model.model.", "model.language_model."])
def test_text_has_the_wrappers_logits_under_every_naming(load, wrapper, tmp_path, caplog, prefix):
    folder = shutil.copytree(wrapper.folder, tmp_path / "model")
    if prefix:
        state = {prefix + name: value for name, value in wrapper.model.model.language_model.state_dict().items()}
        save_file(state | {"vision_tower.unread": torch.ones(1, dtype=torch.int8)}, folder / "model.safetensors")
    model = load(folder, tp=2)
    assert error(model.logits(PROMPT), expected(wrapper)) < TOLERANCE
    assert not caplog.records
    model.save(tmp_path / "saved")
    assert error(load(tmp_path / "saved", tp=3).logits(PROMPT), expected(wrapper)) < TOLERANCE


@pytest.mark.parametrize("flags", [["--layers", "1"], ["--quantize", "int8"]])
def test_verify_takes_the_wrapper(wrapper, flags):
    result = CliRunner().invoke(app, ["verify", str(wrapper.folder), "--device", "cpu", "--json", *flags])
    assert json.loads(result.stdout)["passed"]


def test_the_wrappers_own_quantisation_is_refused(wrapper, tmp_path):
    fields = json.loads((wrapper.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(ConfigError, match="quantization_config"):
        shardwise.load(tmp_path, device="cpu")
