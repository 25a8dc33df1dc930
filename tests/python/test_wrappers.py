"""A model with a vision tower runs as its text model."""

import json

import pytest
import torch
from safetensors.torch import save_file

import shardwise
from reference import TOLERANCE, assert_matches, error
from shardwise.errors import ConfigError
from shardwise.families import FAMILIES
from shardwise.families.wrappers import WRAPPERS, text_config
from test_verify import verify
from towers import WRAPPED


def text_state(source, prefix, head="lm_head.weight"):
    """The decoder's tensors as a live model has them, under another prefix."""
    body = next(m for m in source.model.modules() if source.model.get_input_embeddings() in m.children())
    state = {prefix + name: value.clone() for name, value in body.state_dict().items()}
    weight = source.model.get_output_embeddings().weight
    return state if weight is source.model.get_input_embeddings().weight else state | {head: weight.detach()}


def test_every_wrapper_has_a_case():
    assert {model_type for model_type, _, _ in WRAPPED.values()} == set(WRAPPERS)


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.covering
def test_text_has_the_wrappers_logits(load, wrapper, tmp_path, caplog, name, tp):
    source = wrapper(name)
    caplog.clear()
    model = load(source, tp=tp)
    assert not [record for record in caplog.records if record.name.startswith("shardwise")]
    assert_matches(model, source)
    model.save(tmp_path)
    assert_matches(load(tmp_path, tp=5 - tp), source)


@pytest.mark.parametrize(
    ("prefix", "head"),
    [("language_model.model.", "language_model.lm_head.weight"), ("model.language_model.", "lm_head.weight")],
)
@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.covering
def test_every_naming_loads_and_no_tower_is_read(load, wrapper, tmp_path, name, prefix, head):
    source = wrapper(name)
    fields = json.loads((source.folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    towers = FAMILIES[source.model.config.text_config.model_type].towers
    unreadable = {f"{tower}.weight": torch.ones(1, dtype=torch.int8) for tower in towers}
    save_file(text_state(source, prefix, head) | unreadable, tmp_path / "model.safetensors")
    prompt = source.prompt(30)
    assert error(load(tmp_path, tp=2).logits(prompt), source.logits(prompt)) < TOLERANCE


@pytest.mark.parametrize("name", ["muse_glimmer", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_the_text_form_of_a_decoder_without_a_class_of_its_own(load, wrapper, device, tmp_path, name):
    source = wrapper(name)
    text_config(source.model.config).save_pretrained(tmp_path)
    save_file(text_state(source, "model."), tmp_path / "model.safetensors")
    assert_matches(load(tmp_path, tp=3), source)
    assert verify(tmp_path, "--device", device, "--new-tokens", 4)["passed"]


@pytest.mark.parametrize("flags", [[], ["--layers", "2"], ["--quantize", "int8"]], ids=["whole", "layers", "int8"])
@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.covering
def test_verify_takes_the_wrapper(wrapper, name, flags):
    assert verify(wrapper(name), "--device", "cpu", "--new-tokens", 4, *flags)["passed"]


def test_the_wrappers_own_quantisation_is_read(wrapper, tmp_path):
    fields = json.loads((wrapper("gemma3").folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"quantization_config": {"quant_method": "hqq"}}))
    with pytest.raises(ConfigError, match=r"quantization_config\.quant_method='hqq'"):
        shardwise.load(tmp_path, device="cpu")
