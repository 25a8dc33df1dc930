"""Every family and config option gives transformers' logits, on any number of ranks."""

import copy
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import cases
import shardwise
from reference import TOLERANCE, Reference, assert_matches, config_of, decode, error, load_with, require_type
from shardwise.cli import app
from shardwise.errors import ConfigError, InputError
from shardwise.families import FAMILIES, MODEL_TYPES, describe
from shardwise.families.config import ConfigReader


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize("case", [*cases.FAMILIES, *cases.SHAPES, *cases.RECENT, "qwen4_exp"])
@pytest.mark.covering("case tp")
def test_family_matches(load, reference, case, tp):
    assert_matches(load(reference(case), tp=tp), reference(case))


@pytest.mark.parametrize("tp", [1, 2, 3, 5])
@pytest.mark.parametrize("case", [*cases.RECENT_SHAPES, *cases.RECENT_SETTINGS])
@pytest.mark.covering
def test_option_of_a_recent_family_matches(load, reference, case, tp):
    assert_matches(load(reference(case), tp=tp), reference(case))


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("case", cases.SETTINGS)
@pytest.mark.covering("case tp")
def test_setting_is_honoured(load, reference, case, tp):
    assert_matches(load(reference(case), tp=tp), reference(case))


@pytest.mark.parametrize("case", [*cases.SETTINGS, *cases.RECENT_SETTINGS])
def test_ignoring_a_setting_would_be_noticed(reference, case):
    changed, plain = reference(case), reference((cases.SETTINGS | cases.RECENT_SETTINGS)[case][0])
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


def test_dynamic_rotary_follows_the_prompt_and_then_each_token(reference, device):
    theirs = reference("llama-dynamic_rope")
    with load_with(theirs, device=device, tp=2, max_batched_tokens=16) as model:
        for length in (28, 50):
            prompt, fresh = theirs.prompt(length), copy.deepcopy(theirs.model)  # transformers keeps the longest so far.
            ((tokens, logits),) = decode(model, [prompt], 10)
            output = fresh.generate(
                torch.tensor([prompt]), max_new_tokens=10, output_logits=True, return_dict_in_generate=True
            )
            assert tokens == output.sequences[0, length:].tolist()
            assert error(logits, torch.cat(output.logits)) < TOLERANCE


def test_long_rotary_takes_over_during_generation(reference, device):
    theirs = reference("phi3-long_rope")
    with load_with(theirs, device=device, tp=2, max_batched_tokens=16) as model:
        prompt = theirs.prompt(64)
        ((tokens, logits),) = decode(model, [prompt], 10)
    assert error(logits, np.stack([theirs.logits(prompt + tokens[:step])[-1] for step in range(10)])) < TOLERANCE


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 24},
        cases.SETTINGS["llama-llama3_rope"][1]["rope_scaling"]
        | {"factor": 3.0, "original_max_position_embeddings": 24},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rotary_scaling_lengthens_the_context_by_its_factor(load, reference, tmp_path, scaling):
    fields = cases.fields_of("llama")[1] | {"max_position_embeddings": 24, "rope_scaling": dict(scaling)}
    stretched = transformers.LlamaForCausalLM(transformers.LlamaConfig(**fields)).eval()
    stretched.load_state_dict(reference("llama").model.state_dict())
    theirs = Reference.saved(stretched, tmp_path)
    model = load(theirs, tp=2)
    assert_matches(model, theirs, length=72)
    with pytest.raises(InputError, match="holds 72"):
        model.logits(theirs.prompt(73))


def test_the_docs_and_the_report_list_every_family():
    known = MODEL_TYPES
    table = (Path(__file__).parents[2] / "docs" / "families.md").read_text()
    table = re.sub(r"### Rotary.*?\n## ", "", table, flags=re.DOTALL)
    cells = re.findall(r"^\| (`.*?`) \| (?!Models)", table, re.MULTILINE)
    assert sorted(re.findall(r"`([\w-]+)`", " ".join(cells))) == known
    assert json.loads(CliRunner().invoke(app, ["report", "--json"]).stdout)["families"] == known


def test_every_family_has_a_case():
    assert {model_type for model_type, _ in cases.PLAIN.values()} == FAMILIES.keys()


@pytest.mark.parametrize("case", cases.PLAIN)
def test_every_config_field_is_classified(case):
    family, reader = FAMILIES[cases.PLAIN[case][0]], ConfigReader(config_of(case))
    reader.refuse_general_extensions(family.varying)
    family.spec(reader)
    assert reader.unread(family.irrelevant) == {}


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("llama", {"rope_scaling": {"rope_type": "spiral", "factor": 2.0}}, "rope_type='spiral'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("falcon", {"num_ln_in_parallel_attn": 2}, "num_ln_in_parallel_attn=2"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln=True"),
        ("mpt", {"expansion_ratio": 2}, "expansion_ratio=2"),
        ("mixtral", {"num_experts_per_tok": 9}, "chooses 9 of 8 experts"),
        ("bert", {"is_decoder": True}, "is_decoder=True"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"num_key_value_heads": 5}, "5 key/value heads"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"n_head": 7}, "7 heads do not divide"),
        ("gpt2", {"n_layer": 0}, "n_layer=0"),
        ("gptj", {"rotary_dim": 512}, "rotates 512 dimensions"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact=True"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, r"mlp_only_layers=\[0\]"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal=False"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input=9"),
        ("gemma4_text", {"num_kv_shared_layers": 27}, "num_kv_shared_layers=27"),
        ("gemma4_text", {"per_layer_config": {1: {"intermediate_size": 8}}}, "per_layer_config"),
        ("gemma4_unified_text", {"enable_moe_block": True}, "enable_moe_block=True"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek_v3", {"num_key_value_heads": 8}, "num_key_value_heads=8"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type='per_head'"),
        ("nemotron_h", {"mlp_bias": True}, "mlp_bias=True"),
        ("nemotron_h", {"sliding_window": 9}, "sliding_window=9"),
        ("nemotron_h", {"time_step_limit": [0.5, 0.1]}, "time_step_limit="),
        ("nemotron_h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act='relu'"),
        ("kimi_linear", {"attn_res_block_size": 12}, "attn_res_block_size=12"),
        ("deepseek_v4", {"hc_mult": 1}, "hc_mult=1"),
        ("lfm2_moe", {}, "layer_types="),
        ("muse_glimmer_text", {"attention_bias": True}, "attention_bias=True"),
        ("muse_glimmer_text", {"layer_rope_theta": [7.0] * 52}, "layer_rope_theta="),
        ("qwen3_vl_moe_text", {"norm_topk_prob": False}, "norm_topk_prob=False"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model_type, fields, named):
    require_type(model_type)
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


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"model_type": "mamba"}, "load it with transformers, and pass it to init_inference"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "its text model is a llama, so save that"),
        ({"model_type": "own", "auto_map": {"AutoModel": "a.B"}}, "trust_remote_code=True, and pass it to init_inf"),
        ({"model_type": "from_the_future"}, "with a release that has it, and pass it to init_inference"),
        ({}, "set model_type in config.json"),
    ],
)
def test_a_refused_type_gets_the_nearest_way_forward(tmp_path, fields, advice):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ConfigError, match=advice):
        shardwise.load(tmp_path, device="cpu")


def test_a_type_that_this_transformers_lacks_asks_for_a_newer_one(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    monkeypatch.delitem(transformers.CONFIG_MAPPING._mapping, "qwen3_5", raising=False)
    with pytest.raises(ConfigError, match=r"qwen3_5 models need a newer transformers than \d.*--upgrade transformers"):
        shardwise.load(tmp_path, device="cpu")
