"""`shardwise verify` passes what is right, and finds faults that are planted in the engine's side."""

import copy
import json

import pytest
import torch
from typer.testing import CliRunner

import shardwise
import warm
from cases import FAMILIES, FIRST_FAMILIES, RECENT
from processes import run
from reference import Reference
from shardwise import _core
from shardwise.cli import app
from shardwise.errors import ConfigError
from shardwise.families.blocks import changed
from shardwise.verify import reference as reference_side


def invoke(source, *flags):
    words = ["verify", getattr(source, "folder", source), "--threads", 2, *flags]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def verify(source, *flags):
    result = invoke(source, "--json", *flags)
    verdict = json.loads(result.stdout)
    assert result.exit_code == (0 if verdict["passed"] else 1)
    return verdict


def departures(verdict):
    return [phase["departs_in"] for phase in verdict["phases"]]


@pytest.fixture
def plant(monkeypatch):
    """Has a function change the spec and the tensors on their way into the engine."""
    engine = _core.Engine

    def plant_fault(change):
        def faulty(spec, tensors, *rest):
            change(spec, tensors := dict(tensors))
            return engine(spec, tensors, *rest)

        monkeypatch.setattr(_core, "Engine", faulty)

    return plant_fault


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", [*FAMILIES, "opt-post_norm_projected", "falcon-alibi"])
def test_every_family_passes(reference, device, case, dtype):
    verdict = verify(reference(case), "--device", device, "--tp", 3, "--dtype", dtype)
    assert verdict["passed"]
    assert [(phase["name"], phase["tokens"]) for phase in verdict["phases"]] == [("prefill", 128), ("decode", 32)]
    for phase in verdict["phases"]:
        assert phase["bound"] == (1e-4 if dtype == "float32" else 2 * phase["transformers"]["logit_error"])
        assert 0 < phase["engine"]["logit_error"] <= phase["bound"]
        assert phase["engine"]["top_1_agreement"] > 0.9
        assert phase["engine"]["kl_divergence"] < 0.01


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", RECENT)
@pytest.mark.covering
def test_every_recent_family_passes(reference, device, case, dtype):
    verdict = verify(reference(case), "--device", device, "--tp", 3, "--dtype", dtype)
    assert verdict["passed"], verdict["phases"]


@pytest.mark.parametrize(
    ("case", "layers"), [("gemma4", 3), ("gemma4-experts", 1), ("nemotron_h", 3), ("glm4_moe_lite", 1), ("llama4", 1)]
)
def test_the_first_layers_of_a_config_that_lists_them(reference, device, case, layers):
    verdict = verify(reference(case), "--device", device, "--layers", layers, "--new-tokens", 4)
    assert (verdict["passed"], verdict["layers"]) == (True, layers)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("spoilt", "taken_for_it", "place"),
    [
        ("tokens.weight", "head.weight", "the embeddings"),
        ("layers.1.key.weight", "layers.1.value.weight", "layer 1"),
        ("layers.2.up.weight", "layers.2.gate.weight", "layer 2"),
        ("final_norm.weight", "layers.0.mlp_norm.weight", "layer 3 or the final norm"),
        ("head.weight", "tokens.weight", "the output head"),
    ],
)
def test_a_misplaced_weight_is_found(reference, device, plant, dtype, spoilt, taken_for_it, place):
    plant(lambda _, tensors: tensors.update({spoilt: tensors[taken_for_it]}))
    assert departures(verify(reference("llama-256"), "--device", device, "--tp", 2, "--dtype", dtype)) == [place] * 2


def test_a_fault_of_decoding_alone_is_found(reference, device, plant):
    def forget_what_is_before_the_prompts_length(spec, _):
        spec.layers = [[changed(spec.attentions[0], window=128), spec.mlps[0]], *spec.layers[1:]]

    plant(forget_what_is_before_the_prompts_length)
    result = invoke(reference("llama"), "--device", device)
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, "FAILED: decode first departs in layer 0.")


def test_overflow_is_a_failure_with_a_place(reference, device, tmp_path):
    model = copy.deepcopy(reference("llama-256").model)
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = 1e6
    verdict = verify(Reference.saved(model, tmp_path), "--device", device, "--dtype", "float16")
    assert (departures(verdict), verdict["phases"][0]["engine"]) == (["layer 1"] * 2, None)
    assert verdict["transformers_dtype"] == "bfloat16"

    model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(shardwise.Error, match="even in transformers' float32"):
        invoke(Reference.saved(model, tmp_path), "--device", device)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("case", [*FIRST_FAMILIES, "gemma3_text", "qwen3_moe"])
def test_only_the_first_layers(reference, load, device, plant, tmp_path, case, sharded):
    load(reference(case), tp=2).save(tmp_path)
    source = tmp_path if sharded else reference(case)
    plant(lambda _, tensors: tensors.update({"layers.1.value.weight": tensors["layers.0.value.weight"]}))
    assert [verify(source, "--device", device, "--layers", count)["passed"] for count in (1, 2)] == [True, False]


def test_a_model_too_large_for_transformers(reference, monkeypatch):
    spec = shardwise.families.describe(reference("llama-256").model.config)[1]
    monkeypatch.setattr(_core, "free_memory_of", lambda name: _core.FreeMemory(name, name, 12_000_000))
    with pytest.raises(MemoryError, match="use --layers 2"):
        reference_side.require_room(spec)
    spec.layers = spec.layers[:2]
    reference_side.require_room(spec)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layers", 0], "--layers 0 is out of range; the model has 2"),
        (["--layers", 3], "--layers 3 is out of range"),
        (["--new-tokens", 255], "leaves no room in a context of 256"),
        (["--prompt", "Hi"], "tokenizer"),
    ],
)
def test_refusals(reference, flags, message):
    with pytest.raises(shardwise.Error, match=message):
        invoke(reference("gpt2"), "--device", "cpu", *flags)


def test_under_a_launcher(reference):
    command = ["--module", "--no_local_rank", "shardwise", "verify", reference("gptj").folder, "--device", "cpu"]
    result = run([*warm.launch(), "--num_gpus", 2, *command], DS_ACCELERATOR="cpu")
    assert (result.returncode, result.stdout.count("Passed.")) == (0, 1), result.stderr
    assert "2 ranks as processes" in result.stdout


def test_too_few_layers_for_any_attention(reference):
    with pytest.raises(ConfigError, match="--layers 2 leaves the model no attention; use 3 or more"):
        invoke(reference("nemotron_h"), "--device", "cpu", "--layers", 2)
