"""Every family and config option gives transformers' logits, on any number of ranks."""

import json
import shutil

import pytest
import transformers

import cases
from reference import TOLERANCE, assert_matches, error
from shardwise.errors import ConfigError
from shardwise.families import FAMILIES, describe
from shardwise.families.config import ConfigReader


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize("case", [*cases.FAMILIES, *cases.SHAPES])
def test_family_matches(load, reference, case, tp):
    assert_matches(load(reference(case), tp=tp), reference(case))


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("case", cases.SETTINGS)
def test_setting_is_honoured(load, reference, case, tp):
    assert_matches(load(reference(case), tp=tp), reference(case))


@pytest.mark.parametrize("case", cases.SETTINGS)
def test_ignoring_a_setting_would_be_noticed(reference, case):
    changed, plain = reference(case), reference(cases.SETTINGS[case][0])
    prompt = plain.prompt(70)
    assert error(plain.logits(prompt), changed.logits(prompt)) > 10 * TOLERANCE


@pytest.mark.parametrize(("case", "tp"), [("llama-cut_groups", 9), ("gptj-12_heads", 7), ("gptj-12_heads", 12)])
def test_up_to_one_head_a_rank(load, reference, case, tp):
    assert_matches(load(reference(case), tp=tp), reference(case))


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters", "type"])
@pytest.mark.parametrize("case", ["llama-linear_rope", "llama-llama3_rope"])
def test_every_spelling_of_rotary_scaling(load, reference, tmp_path, case, spelling):
    scaling = dict(cases.SETTINGS[case][1]["rope_scaling"])
    if spelling == "type":
        fields = {"rope_scaling": {"type": scaling.pop("rope_type"), **scaling}}
    else:
        fields = {spelling: scaling | ({"rope_theta": 10000.0} if spelling == "rope_parameters" else {})}
    shutil.copytree(reference(case).folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **cases.fields_of("llama")[1], **fields}))
    assert_matches(load(tmp_path), reference(case))


def test_every_family_has_a_case():
    assert {model_type for model_type, _ in cases.FAMILIES.values()} == FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILIES.values(), ids=list(FAMILIES))
def test_every_config_field_is_classified(family):
    reader = ConfigReader(transformers.AutoConfig.for_model(family.model_type))
    reader.refuse_general_extensions()
    family.spec(reader)
    assert reader.unread(family.irrelevant) == {}


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "rope_type='yarn'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 5}, "5 key/value heads"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"n_head": 7}, "7 heads do not divide"),
        ("gpt2", {"n_layer": 0}, "n_layer=0"),
        ("gptj", {"rotary_dim": 512}, "rotates 512 dimensions"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact=True"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model_type, fields, named):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    with pytest.raises(ConfigError, match=named):
        describe(config)


def test_a_field_from_a_newer_transformers_is_refused_unless_left_alone():
    class Newer(transformers.GPT2Config):
        def __init__(self, logit_scale=1.0, **fields):
            super().__init__(**fields)
            self.logit_scale = logit_scale

    assert describe(Newer())[1].hidden == 768
    with pytest.raises(ConfigError, match=r"logit_scale=2\.0"):
        describe(Newer(logit_scale=2.0))
