"""kv_cache_dtype="fp8", against transformers with the same rounding in its cache."""

import copy
import json
import random
import warnings
from unittest import mock

import pytest
import torch

import shardwise
from cases import LARGE, RECENT
from reference import TOLERANCE, Reference, decode, error, load_with, require_transformers_5
from shardwise import _core
from shardwise.errors import ConfigError, NonFiniteError, UnsupportedError
from shardwise.verify import fp8_cache
from test_cli import run
from test_plan import plan
from test_reproducible import outcome
from test_verify import verify

FP8 = {"kv_cache_dtype": "fp8"}
# Windows, ALiBi, a cap, shared keys, sinks, chunks, latents and recurrent layers.
CASES = [
    "gpt2",
    "gpt_neox",
    "llama",
    "qwen2",
    "bloom",
    "gemma2",
    "gemma4",
    "gpt_oss",
    "llama4",
    "deepseek_v3",
    "qwen3_5",
    "qwen4",
    "deepseek_v32",
]


def rounded_logits(source, ids, nudge=0):
    """`nudge` moves each element before its rounding, by that share of its head's largest."""
    round_heads = fp8_cache.round_heads

    def nudged(states):
        return round_heads(states + nudge * states.abs().amax(-1, keepdim=True))

    with fp8_cache.rounding_caches(), mock.patch.object(fp8_cache, "round_heads", nudged):
        return source.logits(ids)


def settled(source, ids_for):
    """The first ids, by seed, with their logits, in which float32's own noise decides no rounding that matters."""
    noise = 8 * 2**-23
    for seed in range(200):
        ids = ids_for(seed)
        expected = rounded_logits(source, ids)
        if all(error(rounded_logits(source, ids, nudge), expected) < TOLERANCE / 2 for nudge in (noise, -noise)):
            return ids, expected
    raise AssertionError("every prompt has a key or a value between two codes")


def assert_matches_rounded(model, source, length=62, steps=6):
    """Every position of a prompt, and decoding across the edge of a page."""

    def continued(seed):
        return (prompt := source.prompt(length, seed)) + decode(model, [prompt], steps)[0][0][:-1]

    ids, expected = settled(source, continued)
    assert error(source.logits(ids), expected) > 10 * TOLERANCE  # The rounding shows.
    assert error(model.logits(ids), expected) < TOLERANCE
    assert error(decode(model, [ids[:length]], steps)[0][1], expected[-steps:]) < TOLERANCE


def reference_that_rounds(reference, case):
    if case in RECENT:
        require_transformers_5("keeps latents and recurrent state in caches of other kinds")
    return reference(case)


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.covering
def test_it_matches_transformers_with_the_same_rounding(load, reference, case, tp):
    source = reference_that_rounds(reference, case)
    assert_matches_rounded(load(source, tp=tp, **FP8), source)


@pytest.mark.parametrize("kernels", _core.cpu_kernel_sets())
def test_each_set_of_cpu_kernels_rounds_alike(reference, monkeypatch, kernels):
    monkeypatch.setenv("SHARDWISE_CPU_KERNELS", kernels)
    with load_with(reference("llama"), device="cpu", max_batched_tokens=25, **FP8) as model:
        assert_matches_rounded(model, reference("llama"))


def test_stages_and_cached_prefixes_hold_codes_too(load, reference):
    source = reference("qwen2")
    model = load(source, pp=2, prefix_cache=True, **FP8)
    assert_matches_rounded(model, source)
    assert model._engine.stats().prefix_hit_tokens >= 48  # A copy of a page that only starts alike.


def edited(source, folder, edit):
    model = copy.deepcopy(source.model)
    with torch.no_grad():
        for layer in model.model.layers:
            edit(layer.self_attn)
    return Reference.saved(model, folder)


def test_large_keys_and_small_values_lose_no_more_than_others(load, reference, tmp_path):
    def rescale(attention):
        for module, factor in zip("kqvo", (2**11, 2**-11, 2**-9, 2**9), strict=True):
            getattr(attention, f"{module}_proj").weight *= factor

    source, ids = reference("llama"), reference("llama").prompt(70)
    assert (
        error(load(edited(source, tmp_path, rescale), **FP8).logits(ids), load(source, **FP8).logits(ids)) < TOLERANCE
    )


def test_an_overflow_is_not_hidden(load, reference, tmp_path):
    source = edited(reference("llama"), tmp_path, lambda attention: attention.v_proj.weight.fill_(3e38))
    with pytest.raises(NonFiniteError):
        load(source, **FP8).logits(source.prompt(5))


def test_biases_that_would_drown_the_scores_are_reported(load, wrap, reference, tmp_path):
    def enlarge(attention):
        attention.k_proj.bias[3], attention.q_proj.bias[3] = 300, 10

    source = edited(reference("qwen2"), tmp_path, enlarge)
    for start in (load, wrap):
        with pytest.warns(UserWarning, match=r"layer \d's key and query biases .* by about 27.6"):
            start(source, **FP8)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*biases")
        load(source)
        load(reference("qwen2"), **FP8)


@pytest.mark.parametrize("dtype", list(_core.DType.__members__))
@pytest.mark.parametrize(
    ("case", "length"),
    [*((case, 150) for case in ("llama", "gemma4", "deepseek_v3")), *((case, 600) for case in LARGE if "head" in case)],
)
@pytest.mark.covering
def test_reproducible_keeps_its_promise(reference, monkeypatch, device, case, length, dtype):
    source, chance = reference(case), random.Random(f"{case} {dtype}")
    monkeypatch.setenv("SHARDWISE_GPU_KERNELS", chance.choice(["sm_90", "sm_90", "sm_80"]))
    fixed, prompt = {"device": device, "reproducible": True, "dtype": dtype, **FP8}, source.prompt(length)
    with load_with(source, threads=1, **fixed) as model:
        alone = outcome(model, prompt)
    crowd = [source.prompt(chance.randint(1, 70), seed) for seed in range(9)]
    with load_with(source, tp=2, max_batched_tokens=50, prefix_cache=True, **fixed) as model:
        assert outcome(model, prompt, crowd, 4) == alone


@pytest.mark.parametrize("case", ["llama-256", "deepseek_v3", "qwen3_5"])
def test_the_plan_is_what_the_engine_allocates(device, load, reference, case):
    source = reference(case)
    flags = ["--tp", 2, "--device", device, "--dtype", "float16", "--threads", 2, "--batch", 3, "--length", 200]
    planned, model = plan(source.folder, *flags, "--kv-cache-dtype", "fp8"), load(source, tp=2, dtype="float16", **FP8)
    model.generate([source.prompt(150)] * 3, max_new_tokens=50)
    assert planned["kv_cache_dtype"] == "fp8"
    assert [rank["kv_cache"] for rank in planned["ranks"]] == [rank.kv_cache for rank in model.memory()]


def test_a_token_takes_a_byte_for_each_element_and_one_for_each_head(tmp_path):
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32}
    config = {"model_type": "llama", "max_position_embeddings": 8192, "torch_dtype": "float16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = [tmp_path, "--batch", 64, "--length", 8192, "--memory", "60GB"]
    dense, coded = plan(*flags), plan(*flags, "--kv-cache-dtype", "fp8")
    assert coded["ranks"][0]["kv_cache"] == 64 * 8192 * 32 * 2 * 8 * (128 + 1)
    assert coded["fits"]
    assert "or an fp8 KV cache (kv_cache_dtype)" in dense["verdict"]


def test_init_inference_takes_it_and_so_uses_the_engine(wrap, device, reference, no_gradients):
    source = reference("llama")
    ids, expected = settled(source, lambda seed: source.prompt(20, seed))
    engine, given = wrap(source, tp=1, replace_with_kernel_inject=False, **FP8), torch.tensor([ids], device=device)
    start = engine(given[:, :12], use_cache=True)
    rest = engine(given[:, 12:], past_key_values=start.past_key_values)
    assert error(torch.cat([start.logits[0], rest.logits[0]]), expected) < TOLERANCE


def test_a_model_that_pytorch_runs_refuses_it(wrap, reference):
    model = copy.deepcopy(reference("llama").model)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(UnsupportedError, match="kv_cache_dtype is for models that the engine can run"):
        wrap(model, tp=1, **FP8)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["llama", "gemma4", "deepseek_v3"])
@pytest.mark.covering
def test_verify_rounds_both_caches(device, reference, case, dtype):
    source = reference_that_rounds(reference, case)
    verdict = verify(source, "--device", device, "--dtype", dtype, "--kv-cache-dtype", "fp8")
    assert verdict["passed"]
    assert verdict["kv_cache_dtype"] == "fp8"
    assert min(phase["engine"]["logit_error"] for phase in verdict["phases"]) > 10 * TOLERANCE


def test_bench_sets_it_for_each_engine(device, reference):
    flags = ["--device", device, "--threads", "2", "--new-tokens", "1", "--repeats", "1", "--kv-cache-dtype", "fp8"]
    peers = [f"--peer=shardwise:{change}" for change in ("tp=2", "kv=auto", "float16", "float16:kv=fp8")]
    rows = json.loads(run("bench", str(reference("gpt2").folder), *flags, *peers, "--json").stdout)
    assert ["fp8 KV cache" in row["description"] for row in rows] == [True, True, False, False, True]


@pytest.mark.parametrize("name", [None, "auto", "fp8", "fp8_e4m3", torch.float8_e4m3fn])
def test_it_is_off_unless_named(load, reference, name):
    assert ("fp8 KV cache" in str(load(reference("gpt2"), kv_cache_dtype=name))) == (name not in (None, "auto"))


@pytest.mark.parametrize("name", ["fp8_e5m2", "int8", "", 8, True, ["fp8"]])
def test_other_types_are_refused(reference, name):
    message = 'kv_cache_dtype=.* is not supported; use "fp8"'
    with pytest.raises(ConfigError, match=message):
        shardwise.load(reference("gpt2").folder, kv_cache_dtype=name)
    with pytest.raises(ConfigError, match=message):
        shardwise.init_inference(reference("gpt2").model, kv_cache_dtype=name)
