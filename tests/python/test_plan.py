"""`shardwise plan`, and the same check when loading."""

import json
import math
import shutil

import pytest
import torch
from typer.testing import CliRunner

import shardwise
from reference import meta_model
from shardwise import _core
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.cli import app
from shardwise.errors import ConfigError, OutOfMemoryError
from shardwise.families import describe

BLOOM_176B = {"model_type": "bloom", "hidden_size": 14336, "n_head": 112, "n_layer": 70, "vocab_size": 250880}


def output_of(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False).stdout


def plan(*arguments):
    return json.loads(output_of(*arguments, "--json"))


@pytest.fixture
def bloom(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(BLOOM_176B | {"torch_dtype": "bfloat16"}))
    return tmp_path


@pytest.mark.parametrize(("ranks", "batch", "length"), [(1, 1, 200), (2, 7, 250), (3, 40, 100), (2, 2, 12)])
@pytest.mark.parametrize(
    ("case", "dtype"), [("llama-256", "float16"), ("gpt2-head_64", "float32"), ("gptj-12_heads", "bfloat16")]
)
def test_the_plan_is_what_the_engine_allocates(device, load, reference, tmp_path, case, dtype, ranks, batch, length):
    shutil.copy(reference(case).folder / "config.json", tmp_path)
    flags = ["--tp", ranks, "--device", device, "--dtype", dtype, "--threads", 2, "--batch", batch, "--length", length]
    planned = plan(tmp_path, *flags)
    assert planned["fits"]

    model, prompt = load(reference(case), tp=ranks, dtype=dtype), reference(case).prompt(length * 3 // 4)
    model.generate([prompt] * batch, max_new_tokens=length - len(prompt))
    for expected, held in zip(planned["ranks"], model.memory(), strict=True):
        assert (held.weights, held.kv_cache) == (expected["weights"], expected["kv_cache"])
        assert held.weights + held.kv_cache + held.workspace == pytest.approx(sum(expected.values()), rel=0.03)


def test_steps_grow_only_where_a_gpu_has_memory_to_spare():
    spec, setup = describe(make_config(*SHAPES["llama-3-8b"]))[1], _core.Setup(1, _core.DType.float16, True, 1, 1, 8192)
    least = _core.estimate_memory(spec, setup)[0].workspace
    tight, roomy = (
        _core.plan_ranks(spec, setup, [_core.FreeMemory("cuda:0", "0", gigabytes * 10**9)])[0].use.workspace
        for gigabytes in (24, 80)
    )
    assert tight == least
    assert 3 * least < roomy < 4 * least


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_plan_of_stages_is_what_the_engine_allocates(device, load, reference, ranks):
    source = reference("llama-256")
    flags = ["--tp", ranks, "--pp", 2, "--device", device, "--threads", 2, "--batch", 3, "--length", 200]
    planned, model = plan(source.folder, *flags), load(source, tp=ranks, pp=2)
    model.generate([source.prompt(150)] * 3, max_new_tokens=50)
    assert planned["split"] == {"tp": ranks, "pp": 2}
    for expected, held in zip(planned["ranks"], model.memory(), strict=True):
        assert (held.weights, held.kv_cache) == (expected["weights"], expected["kv_cache"])
    assert "stage" in output_of(source.folder, *flags)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("shape", [name for name in SHAPES if not name.endswith(("gpt-2", "opt-125m", "-small"))])
def test_no_rank_holds_much_more_than_its_share(shape, ranks, on_gpu):
    config = make_config(*SHAPES[shape])
    whole = 2 * sum(parameter.numel() for parameter in meta_model(config).parameters())
    uses = _core.estimate_memory(describe(config)[1], _core.Setup(ranks, _core.DType.float16, on_gpu, 1))
    # These experts are 58 units of 32 columns wide, which four ranks cannot share evenly.
    most = 15 / 58 if (shape, ranks) == ("nemotron-3-nano-half", 4) else 1.03 / ranks
    if shape.startswith("qwen4"):  # Every rank holds the gates of the streams, which are 0.7% of it.
        most += 0.007
    assert whole / ranks <= max(use.weights + use.host_weights for use in uses) <= most * whole


def test_the_advice_is_the_smallest_rank_count_that_fits(bloom):
    single = plan(bloom, "--memory", "80GB")
    assert (single["fits"], single["dtype"]) == (False, "bfloat16")
    assert math.isclose(single["ranks"][0]["weights"], 2 * 176.25e9, rel_tol=1e-3)
    assert "it would fit with tp=5 " in single["verdict"]
    assert [plan(bloom, "--memory", "80GB", "--tp", ranks)["fits"] for ranks in (4, 5)] == [False, True]
    assert "or a 16-bit dtype" in plan(bloom, "--memory", "80 GiB", "--tp", 8, "--dtype", "float32")["verdict"]
    assert "no rank count or type would fit" in plan(bloom, "--memory", "0.1gb")["verdict"]
    table = output_of(bloom, "--memory", "80GB", "--tp", 8)
    assert "0-7" in table
    assert "It fits 80" in table


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory", "lots"], "memory='lots' is no size"),
        (["--batch", 0], "batch=0 is out of range"),
        (["--length", -1], "length=-1 is outside"),
        (["--tp", 113], "113"),
    ],
)
def test_refusals(bloom, flags, message):
    with pytest.raises(ConfigError, match=message):
        plan(bloom, "--device", "cpu", *flags)


def test_loading_refuses_before_it_looks_for_weights(device, wrap, bloom):
    fields = BLOOM_176B | {"n_layer": 280, "hidden_size": 4 * 14336}
    (bloom / "config.json").write_text(json.dumps(fields))
    assert "does not fit this machine" in plan(bloom, "--device", device)["verdict"]
    with pytest.raises(OutOfMemoryError, match="the weights need"):
        shardwise.load(bloom, device=device)

    wide = make_config("bloom", {"hidden_size": 16384, "n_head": 128, "n_layer": 1, "vocab_size": 16_000_000})
    for inject in (True, False):
        with pytest.raises(OutOfMemoryError, match="the weights need"):
            wrap(meta_model(wide), 1, replace_with_kernel_inject=inject, dtype=torch.float32, checkpoint=bloom)
