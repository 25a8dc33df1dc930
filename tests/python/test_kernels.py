"""Each kernel variant, at sizes that select it, and the error of 16-bit types."""

import itertools
import re
import sys

import numpy as np
import pytest
import torch

import cases
import shardwise
from drafters import build_variant
from processes import run
from reference import (
    TOLERANCE,
    Reference,
    assert_matches,
    build_model,
    decode,
    decode_error,
    error,
    fed_back,
    load_with,
)
from shardwise import _core
from shardwise.errors import ConfigError, DeviceError

HALF_TYPES = ["float16", "bfloat16"]


def assert_as_accurate_as_transformers(model, exact, peer, prompts, steps):
    """Against float32, our error in a 16-bit type is at most twice that of transformers in the same type."""
    decoded = decode(model, prompts, steps)
    theirs, truth = (reference.logits_of_each(fed_back(prompts, decoded)) for reference in (peer, exact))

    longest = prompts.index(max(prompts, key=len))
    expected, their_prefill = (logits[longest][: len(prompts[longest])] for logits in (truth, theirs))
    assert error(model.logits(prompts[longest]), expected) <= 2 * error(their_prefill, expected)

    expected, their_steps = (np.stack([row[-steps:] for row in logits]) for logits in (truth, theirs))
    assert error(np.stack([logits for _, logits in decoded]), expected) <= 2 * error(their_steps, expected)


EVERY_CUT = [*cases.FIRST_FAMILIES, "opt-post_norm_projected", "gpt2-narrower_than_ranks"]
OTHERS = [case for case in cases.SMOOTH_FAMILIES if case not in EVERY_CUT]


@pytest.mark.parametrize(
    ("case", "dtype", "tp"),
    [
        *itertools.product(EVERY_CUT, HALF_TYPES, [1, 2, 3, 4]),
        *((case, *setup) for case in OTHERS for setup in [("float16", 1), ("bfloat16", 3)]),
    ],
)
@pytest.mark.covering("case dtype", "case tp", "dtype tp")
def test_16_bit_error(load, device, reference, case, dtype, tp):
    exact = reference(case)
    prompts = [exact.prompt(length, seed=length) for length in (60, 5, 1)]
    model = load(exact, dtype=dtype, tp=tp)
    assert_as_accurate_as_transformers(model, exact, exact.in_type(dtype, device), prompts, steps=12)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("case", cases.LARGE)
@pytest.mark.covering
def test_large_shapes_in_float32(load, reference, case, tp):
    assert_matches(load(reference(case), tp=tp), reference(case), length=520, steps=5)


@pytest.mark.parametrize(("dtype", "tp"), [("float16", 1), ("bfloat16", 2)])
@pytest.mark.parametrize("case", cases.LARGE)
@pytest.mark.covering
def test_large_shapes_in_16_bits(load, device, reference, case, dtype, tp):
    exact = reference(case)
    prompts = [exact.prompt(length, seed=length) for length in (570, 253, 3)]  # Decoding crosses a chunk's edge.
    model = load(exact, dtype=dtype, tp=tp)
    assert_as_accurate_as_transformers(model, exact, exact.in_type(dtype, device), prompts, steps=8)


@pytest.mark.parametrize("batch", [1, 2, 5, 8, 9, 16, 17, 32, 33, 64, 65, 129, 256])
@pytest.mark.parametrize("case", ["llama-256", "gptj-12_heads"])
@pytest.mark.covering
def test_every_batch_size_class(load, device, reference, case, batch):
    exact = reference(case)
    prompts = [exact.prompt(2 + row % 7, seed=row) for row in range(batch)]
    assert decode_error(load(exact, tp=2), exact, prompts, steps=4) < TOLERANCE
    model = load(exact, dtype="float16", tp=2)
    assert_as_accurate_as_transformers(model, exact, exact.in_type("float16", device), prompts, steps=4)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_every_tile_and_cluster(gpu, reference, dtype, reproducible):
    exact = reference("llama-wide_mlp")
    peer = exact.in_type(dtype, gpu)
    with shardwise.load(exact.folder, device=gpu, dtype=dtype, reproducible=reproducible) as model:
        for length in (20, 50, 90, 120, 151, 251):
            assert_as_accurate_as_transformers(model, exact, peer, [exact.prompt(length)], steps=2)


@pytest.mark.parametrize("kernels", _core.cpu_kernel_sets())
@pytest.mark.parametrize(
    "case", [*cases.SMOOTH_FAMILIES, "gpt2-5_heads", "gpt2-quick_gelu", "bloom-head_80", "llama-256"]
)
@pytest.mark.covering
def test_every_cpu_instruction_set(monkeypatch, reference, case, kernels):
    monkeypatch.setenv("SHARDWISE_CPU_KERNELS", kernels)
    exact = reference(case)
    with shardwise.load(exact.folder, device="cpu", tp=2) as model:
        assert f"{kernels} kernels" in repr(model)
        assert_matches(model, exact)
    for dtype in HALF_TYPES:
        with shardwise.load(exact.folder, device="cpu", dtype=dtype) as model:
            assert_as_accurate_as_transformers(model, exact, exact.in_type(dtype, "cpu"), [exact.prompt(70)], steps=8)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("kernels", ["sm_60", "sm_70", "sm_80", "sm_90"])
@pytest.mark.parametrize(
    "case", ["gpt2-head_64", "bloom-head_80", "gpt_neo-head_128", "gptj-head_256", "llama-group_12"]
)
def test_every_gpu_generation(monkeypatch, gpu, reference, case, kernels, reproducible):
    monkeypatch.setenv("SHARDWISE_GPU_KERNELS", kernels)
    exact, options = reference(case), {"device": gpu, "tp": 2, "threads": 2, "reproducible": reproducible}
    with shardwise.load(exact.folder, **options) as model:
        assert re.search(r"sm_\d+(?= kernels)", repr(model))[0] <= kernels
        assert_matches(model, exact)
    prompts = [exact.prompt(length, seed=length) for length in (400, *range(1, 20))]
    for dtype in HALF_TYPES:
        with shardwise.load(exact.folder, dtype=dtype, **options) as model:
            assert_as_accurate_as_transformers(model, exact, exact.in_type(dtype, gpu), prompts, steps=3)


def test_a_card_that_the_build_cannot_serve_is_refused(gpu, reference):
    """The driver is told to ignore machine code, and not to compile any either."""
    command = [sys.executable, "-c", "import sys, shardwise; shardwise.load(sys.argv[1], device=sys.argv[2])"]
    result = run(
        [*command, reference("gpt2").folder, gpu], CUDA_FORCE_PTX_JIT=1, CUDA_DISABLE_PTX_JIT=1, CUDA_CACHE_DISABLE=1
    )
    assert re.search(r"DeviceError: .+ \(sm_(\d+)\) cannot run this build, made for .+ CUDAARCHS=\1", result.stderr), (
        result.stderr
    )


def test_an_unknown_gpu_generation_is_refused(monkeypatch, gpu, reference):
    monkeypatch.setenv("SHARDWISE_GPU_KERNELS", "volta")
    with pytest.raises(ConfigError, match=r"volta.*sm_70"):
        shardwise.load(reference("gpt2").folder, device=gpu)


def test_an_unknown_instruction_set_is_refused(monkeypatch, reference):
    monkeypatch.setenv("SHARDWISE_CPU_KERNELS", "sse9")
    with pytest.raises(ConfigError, match=r"sse9.*avx2"):
        shardwise.load(reference("gpt2").folder, device="cpu")


def test_scores_beyond_float16_stay_finite(load, device, tmp_path):
    model = build_model("gpt_neo")
    attention = model.transformer.h[0].attn.attention
    attention.q_proj.weight.data *= 150
    attention.k_proj.weight.data *= 150
    exact = Reference.saved(model, tmp_path)
    prompt = exact.prompt(40)
    with torch.no_grad():
        ids = torch.tensor(prompt)
        normed = model.transformer.h[0].ln_1(model.transformer.wte(ids) + model.transformer.wpe(torch.arange(40)))
        assert (attention.q_proj(normed)[:, :8] @ attention.k_proj(normed)[:, :8].T).tril().abs().max() > 65504
    ours = load(exact, dtype="float16", tp=2)
    assert_as_accurate_as_transformers(ours, exact, exact.in_type("float16", device), [prompt], steps=8)


def test_overflow_is_an_error_and_spoils_no_later_request(load, tmp_path):
    model = build_model("llama")
    model.model.embed_tokens.weight.data[7] = 1e6  # Infinite in float16.
    exact = Reference.saved(model, tmp_path)
    ours = load(exact, dtype="float16", tp=2)
    before = ours.logits([1, 2, 3])
    with pytest.raises(DeviceError, match=r"NaN or infinity.*bfloat16"):
        ours.generate([7] * 60, max_new_tokens=4, do_sample=True)
    np.testing.assert_array_equal(ours.logits([1, 2, 3]), before)  # On the page that now holds NaN.
    assert np.isfinite(decode(ours, [[1, 2, 3]], 2)[0][1]).all()


@pytest.mark.parametrize(
    ("case", "fields"),
    [("llama", {}), ("bloom", {}), ("gpt_oss", {"sliding_window": 600}), ("deepseek_v3", {})],
)
def test_threads_share_out_the_keys_of_a_lone_sequence(tmp_path, case, fields):
    """With slopes, sinks, a window that starts inside a page, and latents."""
    source = Reference.saved(build_variant(case, max_position_embeddings=1024, **fields), tmp_path)
    with load_with(source, device="cpu", threads=12) as model:
        assert decode_error(model, source, [source.prompt(830)], 4) < TOLERANCE
