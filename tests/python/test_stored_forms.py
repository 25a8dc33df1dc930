"""Publishers store a model in other ways than transformers saves it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from cases import RECENT, fields_of
from reference import TOLERANCE, error
from shardwise.errors import CheckpointError

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "own.Model"}}  # With which any unused tensor is refused.


def stored_as(source, folder, change=lambda tensors: tensors, **fields):
    config = json.loads((source.folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | OWN_CODE | fields))
    tensors = change(load_file(source.folder / "model.safetensors"))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def assert_same_logits(model, source):
    prompt = source.prompt(30)
    assert error(model.logits(prompt), source.logits(prompt)) < TOLERANCE


@pytest.mark.parametrize("case", RECENT)
def test_the_tensors_of_a_live_model_load_and_all_are_used(load, reference, tmp_path, case):
    """Those of experts are stacked, and some have other names."""
    source = reference(case)
    assert_same_logits(load(stored_as(source, tmp_path, lambda _: source.model.state_dict()), tp=2), source)


@pytest.mark.parametrize(
    ("case", "extra", "fields"),
    [
        ("deepseek_v3", "model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("glm4_moe_lite", "model.layers.2.shared_head.head.weight", {"num_nextn_predict_layers": 1}),
        ("glm4_moe", "model.layers.2.enorm.weight", {"num_nextn_predict_layers": 1}),
        ("qwen3_next", "mtp.fc.weight", {}),
        ("qwen3_5", "mtp.layers.0.self_attn.q_proj.weight", {}),
        ("nemotron_h", "mtp.layers.0.eh_proj.weight", {}),
        ("gemma4", "model.layers.3.self_attn.k_proj.weight", {}),
    ],
)
def test_what_the_next_token_does_not_need_is_not_read(load, reference, tmp_path, case, extra, fields):
    unreadable = {extra: torch.ones(1, dtype=torch.int8)}
    assert_same_logits(load(stored_as(reference(case), tmp_path, lambda t: t | unreadable, **fields)), reference(case))


def test_a_layer_beyond_those_that_predict_further_tokens_is_noticed(load, reference, tmp_path):
    extra = {"model.layers.3.enorm.weight": torch.ones(1)}
    with pytest.raises(CheckpointError, match=r"holds model\.layers\.3\.enorm\.weight"):
        load(stored_as(reference("deepseek_v3"), tmp_path, lambda t: t | extra, num_nextn_predict_layers=1))


def test_nemotrons_backbone_and_pattern(load, reference, tmp_path):
    source = reference("nemotron_h")
    stored_as(source, tmp_path, lambda tensors: {name.replace("model.", "backbone."): t for name, t in tensors.items()})
    model_type, fields = fields_of("nemotron_h")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": model_type, "rope_theta": 1e4, **fields, **OWN_CODE})
    )
    assert_same_logits(load(tmp_path, tp=2), source)


def test_kimi_k2_is_deepseek_v3(load, reference, wrapper, tmp_path):
    assert_same_logits(
        load(stored_as(reference("deepseek_v3"), tmp_path, model_type="kimi_k2")), reference("deepseek_v3")
    )
    source = wrapper("kimi_k25")
    text = source.model.config.text_config.to_dict() | {"model_type": "kimi_k2"}
    assert_same_logits(load(stored_as(source, tmp_path, text_config=text)), source)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_that_may_be_transposed(load, wrapper, tmp_path, transposed):
    source = wrapper("qwen3_vl_moe")
    state = {name: t.mT if transposed and ".experts." in name else t for name, t in source.model.state_dict().items()}
    assert_same_logits(load(stored_as(source, tmp_path, lambda _: state), tp=3), source)


def test_a_flat_config_of_qwen2_5_vl(load, wrapper, tmp_path):
    source = wrapper("qwen2_5_vl")
    shutil.copy(source.folder / "model.safetensors", tmp_path)
    fields = fields_of("qwen2_5_vl")[1] | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen2_5_vl", "tie_word_embeddings": False, **fields})
    )
    assert_same_logits(load(tmp_path), source)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("case", ["nemotron_h", "lfm2", "deepseek_v3", "qwen3_5"])
def test_vectors_in_float32_do_not_decide_the_type(load, reference, tmp_path, case, quantize):
    def narrowed(tensors):
        return {name: t if name.endswith(("A_log", "bias", ".D")) else t.bfloat16() for name, t in tensors.items()}

    model = load(stored_as(reference(case), tmp_path, narrowed), quantize=quantize)
    model.save(tmp_path / "saved")
    load(tmp_path / "saved").save(tmp_path / "again")
    for name in ("saved", "again"):
        assert json.loads((tmp_path / name / "shardwise.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("qwen3_next", "model.layers.0.linear_attn.in_proj_qkvz.weight"),
        ("qwen3_5", "model.layers.0.linear_attn.conv1d.weight"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj.weight"),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj_bias"),
        ("gemma4", "model.embed_tokens_per_layer.weight"),
    ],
)
def test_a_shared_tensor_of_another_shape_is_refused(load, reference, tmp_path, case, name):
    with pytest.raises(CheckpointError, match=f"{name} .* where the config needs"):
        load(stored_as(reference(case), tmp_path, lambda tensors: tensors | {name: tensors[name][..., 1:]}))
