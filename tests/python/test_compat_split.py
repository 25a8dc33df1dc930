"""Models of other families, split inside PyTorch."""

import functools
import re

import huggingface_hub
import pytest
import torch

import needs
import shardwise
from processes import SCRIPTS, reports, run_ranks
from reference import TOLERANCE, meta_model
from shardwise.compat.split.policy import policy_layout
from unknown_models import CASES, build, inputs_for, policy_for


@functools.cache
def findings(device, ranks, *names):
    found = reports(run_ranks(device, ranks, SCRIPTS / "split.py", *names)[0])
    assert len(found) == ranks
    return found


def on_two_ranks(device, name):
    return [rank[name] for rank in findings(device, 2, *CASES, "16-bit", "edited", "misuse")]


def assert_split_and_equal(found, untried=False):
    for rank in found:
        assert rank["error"] < TOLERANCE
        assert all(rank["same_tokens"])
        assert rank["unfreed"] == []
    assert [rank["said"].count("shardwise: ") for rank in found] == [1] + [0] * (len(found) - 1)
    assert ("that no trial reached" in found[0]["said"]) == untried


@pytest.mark.parametrize("case", CASES)
def test_a_split_model_matches_the_whole_one(device, case):
    first, second = on_two_ranks(device, case)
    assert_split_and_equal([first, second], case.endswith("untried"))
    assert all(share + second["shares"][name] == pytest.approx(1) for name, share in first["shares"].items())
    assert ("by injection_policy" if CASES[case][3] else "by transformers' tensor-parallel plan") in first["said"]

    named = first["said"].partition("whole on every rank: ")[2].split(", ")
    for name, parameter in build(case)[0].named_parameters():
        is_named = re.sub(r"\.\d+\b", ".*", name).removesuffix(".weight") in named
        assert is_named == (parameter.ndim > 1 and name not in first["shares"]), name
        if re.search(r"(layers?|block)\.\d", name) and parameter.ndim > 1 and not re.search(r"norm|gate\.", name):
            assert is_named == (
                (case == "seed_oss-mlp" and "self_attn" in name)
                or bool(re.search(r"experts\.\d", name))  # Those of transformers 4, whose plans leave them out.
                or (case == "t5-untried" and "relative_attention_bias" in name)
                or (case == "seed_oss-one-key" and bool(re.search("[kv]_proj", name)))
            ), name


def test_16_bit_error(device):
    for rank in on_two_ranks(device, "16-bit"):
        assert all(0 < ours <= 2 * theirs for ours, theirs in rank.values())


@pytest.mark.parametrize(
    ("edit", "cut", "said"),
    [
        ("hook", 14, "split inside PyTorch over 2 ranks"),
        ("weight read", 13, "whole on every rank: model.embed_tokens, model.layers.*.mlp.up_proj"),
        ("one rank", 0, "has a forward hook on rank 1"),
    ],
)
def test_an_edited_model_of_a_known_family_keeps_its_code(device, edit, cut, said):
    first, second = (rank[edit] for rank in on_two_ranks(device, "edited"))
    assert max(first["error"], second["error"]) < TOLERANCE
    assert first["cut"] == second["cut"] == cut
    assert said in first["said"]
    assert (first["said"].count("\n"), second["said"]) == (1, "")


def test_a_block_with_a_hook_is_not_cut():
    model = build("seed_oss")[0]
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(shardwise.Error, match="up_proj has a forward hook"):
        policy_layout(model, policy_for(model, {"SeedOssDecoderLayer": ("down_proj",)}), 2)


def test_misuse_is_an_error_on_every_rank(device):
    found = on_two_ranks(device, "misuse")
    for name, message in {
        "norm_over_heads": "ConfigError: injection_policy cannot be honoured: in a trial",
        "first_for_last": "ConfigError: injection_policy cannot be honoured: in a trial",
        "other_weights": "ConfigError: ranks 0 and 1 have different weights",
        "other_ids": "InputError: ranks 0 and 1 gave forward different arguments",
        "other_option": "InputError: ranks 0 and 1 gave generate different arguments",
        "other_call": "InputError: ranks 0 and 1 are out of step",
        "attentions": "UnsupportedError: output_attentions",
        "backward": "UnsupportedError: a split model has no backward pass",
        "save": "UnsupportedError: a split model cannot be saved",
        "copy": "UnsupportedError: a split model cannot be saved, copied",
        "again": "StateError: this model is split already",
    }.items():
        assert all(rank[name].startswith(message) for rank in found), (name, found[0][name])
    assert found[0]["alone"].startswith("RankTimeoutError: rank 0 waited 2 s")


@pytest.mark.hub
def test_trained_t5_on_two_ranks(device):
    try:
        files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
        folder = huggingface_hub.snapshot_download("google-t5/t5-small", allow_patterns=files)
    except Exception as problem:  # The hub client passes on the errors of its HTTP library.
        needs.skip("hub", f"google-t5/t5-small could not be fetched: {problem}")
    output, errors = run_ranks(device, 2, SCRIPTS / "translate.py", folder)
    assert errors.count("t5 in float32, split inside PyTorch by injection_policy over 2 ranks") == 1
    assert [rank["texts"][0] for rank in reports(output)] == ["Das Haus ist wunderbar."] * 2
    assert all(rank["same_tokens"] and rank["error"] < TOLERANCE for rank in reports(output))


@pytest.mark.parametrize("ranks", range(2, 7))
def test_each_query_head_lies_once_and_beside_its_key_head(ranks):
    model = build("seed_oss")[0]
    cuts = policy_layout(model, policy_for(model, {"SeedOssDecoderLayer": ("o_proj",)}), ranks).cuts
    queries, keys = (
        [range(span.start // 8, span.stop // 8) for span in cuts[f"model.layers.0.self_attn.{name}_proj"].spans]
        for name in "qk"
    )
    assert [head for heads in queries for head in heads] == list(range(6))
    assert [{head // 2 for head in heads} for heads in queries] == [set(heads) for heads in keys]
    assert all(queries)


@pytest.mark.parametrize(
    ("case", "names", "options", "message"),
    [
        ("t5", None, {}, "start the script with `shardwise launch --num_gpus 2`"),
        ("t5", None, {"tp_size": 6}, "tp_size=6 is more than the 5 attention heads"),
        ("seed_oss", None, {"tp_size": 7}, "tp_size=7 is more than the 6 attention heads"),
        ("t5", None, {"dtype": torch.int8}, "int8 is not supported for t5 models.*use torch.float16"),
        ("t5", None, {"reproducible": True}, "reproducible=True is not supported for t5 models"),
        ("t5", None, {"checkpoint": "folder"}, "checkpoint= is not supported.*from_pretrained"),
        ("t5", None, {"save_mp_checkpoint_path": "folder"}, "call save_pretrained before"),
        ("t5", {"T5Block": "SelfAttention.q"}, {}, r"beside .*SelfAttention.q \(k, v, o\) are neither"),
        ("t5", {"T5Block": "layer_norm"}, {}, "'layer_norm', which is no linear layer of T5Block"),
        ("t5", None, {"injection_policy": {torch.nn.LSTM: "wo"}}, "LSTM.*no class in this model"),
        ("glm4", {"Glm4DecoderLayer": "down_proj"}, {}, "gate_up_proj has 100 outputs.*fused"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(case, names, options, message):
    model, policy = build(case)
    expected = model(**inputs_for(model)).logits
    options = {"injection_policy": policy_for(model, names) if names else policy, "dtype": torch.half, **options}
    with pytest.raises(shardwise.Error, match=message):
        shardwise.init_inference(model, tensor_parallel={"tp_size": options.pop("tp_size", 2)}, **options)
    assert torch.equal(model(**inputs_for(model)).logits, expected)


def test_a_meta_model_is_refused():
    with pytest.raises(shardwise.Error, match=r"meta device.*from_pretrained"):
        shardwise.init_inference(meta_model(build("seed_oss")[0].config), tensor_parallel={"tp_size": 2})


@pytest.mark.parametrize("case", ["t5", "bart", "electra"])
def test_with_neither_policy_nor_plan_the_error_shows_a_policy(case):
    model, policy = build(case)
    with pytest.raises(ValueError, match="needs an injection_policy") as caught:
        shardwise.init_inference(model, tensor_parallel={"tp_size": 2})
    shown = {}
    code = str(caught.value).partition("try:\n")[2].replace("    ", "")
    exec(code, {"model": model, "init_inference": lambda *_, injection_policy: shown.update(injection_policy)})
    right = {kind: (names,) if isinstance(names, str) else names for kind, names in policy.items()}
    assert policy_layout(model, shown, 2) == policy_layout(model, right, 2)
