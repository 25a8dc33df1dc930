"""Speculation changes no token, and under reproducible=True no bit of a logprob."""

import copy
import functools
import json
import random
import shutil
import time

import numpy as np
import pytest
import torch

from cases import FAMILIES, LARGE, RECENT, RECURRENT
from drafters import DEEP, Mtp, build_heads, build_variant
from processes import SCRIPTS, reports, run_ranks
from reference import TOLERANCE, Reference, decode_error, load_with
from shardwise import _core

CASES = [*FAMILIES, *RECENT, "llama-cut_groups", "opt-post_norm_projected", "bloom-residual_after_norm"]
SAMPLED = {"do_sample": True, "temperature": 0.7}
OPTIONS = {
    "greedy": {},
    "sampled": SAMPLED | {"top_k": 0},
    "filtered": SAMPLED | {"top_k": 20, "top_p": 0.9},
    "nucleus": SAMPLED | {"top_k": 0, "top_p": 0.8, "min_p": 0.02},
    "penalised": SAMPLED | {"repetition_penalty": 1.3},
    "no_repeats": {"no_repeat_ngram_size": 3, "forced_eos_token_id": 2},
    "biased": {"sequence_bias": [[[3], 1.5], [[3, 4], 6.0], [[3, 4, 5], 9.0]], "bad_words_ids": [[4, 5, 3]]},
    "ending": SAMPLED | {"eos_token_id": list(range(10)), "min_new_tokens": 9},
}


@pytest.fixture(scope="module")
def twin(reference, tmp_path_factory):
    """A drafter for each case that is right more often than not: the same model, with a little noise."""

    @functools.cache
    def make(case):
        model, noise = copy.deepcopy(reference(case).model), torch.Generator().manual_seed(0)
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(1 + 0.04 * torch.randn(weight.shape, generator=noise))
        return Reference.saved(model, tmp_path_factory.mktemp("twin")).folder

    return make


def generate(model, prompts, new_tokens=30, **options):
    options = {"eos_token_id": [], "logprobs": True, "seed": list(range(len(prompts)))} | options
    return model.generate(prompts, max_new_tokens=new_tokens, **options)


def bits(results):
    return [
        (each.token_ids, np.float32(each.logprobs or []).tobytes(), each.top_logprobs, each.finish_reason)
        for each in results
    ]


def totals(results):
    return sum(each.drafted_tokens for each in results), sum(each.accepted_tokens for each in results)


def crowd(source, lengths=(50, 1, 61, 20)):
    return [source.prompt(length, seed) for seed, length in enumerate(lengths)]


@pytest.mark.parametrize("drafter", ["twin", "lookup"])
@pytest.mark.parametrize("dtype", list(_core.DType.__members__))
@pytest.mark.parametrize("case", CASES)
@pytest.mark.covering("case drafter")
def test_every_family_keeps_its_bits(reference, twin, monkeypatch, device, case, dtype, drafter):
    source, chance = reference(case), random.Random(f"{case} {dtype} {drafter}")
    monkeypatch.setenv("SHARDWISE_GPU_KERNELS", chance.choice(["sm_90", "sm_90", "sm_80", "sm_60"]))
    monkeypatch.setenv("SHARDWISE_CPU_KERNELS", chance.choice(_core.cpu_kernel_sets()))
    fixed = {"device": device, "reproducible": True, "dtype": dtype, "kv_cache_dtype": chance.choice([None, "fp8"])}
    options = OPTIONS[chance.choice(["greedy", "sampled", "filtered", "penalised"])]
    with load_with(source, **fixed) as model:
        expected = bits(generate(model, crowd(source), **options))
    speculate = "lookup" if drafter == "lookup" else twin(case)
    varied = {"tp": chance.choice([1, 2]), "max_batched_tokens": chance.choice([0, 23])}
    with load_with(source, speculate=speculate, drafts=chance.choice([1, 4, 15]), **fixed, **varied) as model:
        results = generate(model, crowd(source), **options)
    assert bits(results) == expected
    drafted, accepted = totals(results)
    assert accepted < drafted or drafter == "twin"
    assert accepted > 0 or drafter == "lookup"


@pytest.mark.parametrize("case", ["llama", "gemma2", "deepseek_v3", *RECURRENT])
def test_a_model_that_drafts_for_itself_is_always_right(reference, device, case):
    """So the drafter's cache and its noise are those of the model."""
    source = reference(case)
    with load_with(source, device=device, reproducible=True, speculate=source.folder, drafts=5) as model:
        drafted, accepted = totals(generate(model, crowd(source), 70, **OPTIONS["filtered"]))
        while (stats := model._engine.stats()).running:  # They are published after the last tokens.
            time.sleep(0.001)
    assert (stats.drafted_tokens, stats.accepted_tokens) == (drafted, accepted)
    assert accepted == drafted > 4 * 50


@pytest.mark.parametrize("drafts", [0, 3], ids=["adaptive", "fixed"])
@pytest.mark.parametrize("drafter", ["twin", "lookup"])
def test_every_option_keeps_its_bits(reference, twin, device, drafter, drafts):
    source, fixed = reference("llama"), {"device": device, "reproducible": True}
    prompts = [*crowd(source), source.prompt(7) * 6]

    def outcomes(model):
        every = [generate(model, prompts, 40, top_logprobs=3, **options) for options in OPTIONS.values()]
        return every + [generate(model, prompts, limit, logprobs=False) for limit in (1, 2, 3, 4, 5)]

    with load_with(source, **fixed) as model:
        expected = outcomes(model)
    speculate = "lookup" if drafter == "lookup" else twin("llama")
    with load_with(source, speculate=speculate, drafts=drafts, tp=3 if drafts else 1, **fixed) as model:
        results = outcomes(model)
    assert [bits(each) for each in results] == [bits(each) for each in expected]
    if drafts and drafter == "twin":
        assert all(totals(each)[1] > 0 for each in results[: len(OPTIONS)])


def test_counting_penalties_and_stop_strings_see_each_draft(reference, device):
    source = reference("llama")
    table = _core.TokenTable([bytes([97 + token % 7]) for token in range(source.model.config.vocab_size)])

    def outcomes(model):
        requests = [_core.RequestSpec() for _ in range(12)]
        for seed, request in enumerate(requests):
            request.prompt, request.max_new_tokens, request.logprobs = source.prompt(9, seed), 60, True
            request.logit_bias, request.seed, request.sampling.temperature = {5: 3.0, 6: 3.0}, seed, 0.5
            if seed % 2:
                request.sampling.frequency_penalty, request.sampling.presence_penalty = 0.4, 0.3
            request.stop_at(["fg", "abc"], table)
        return [ticket.result() for ticket in model._engine.submit(requests)]

    with load_with(source, device=device, reproducible=True) as model:
        expected = outcomes(model)
    with load_with(source, device=device, reproducible=True, speculate=source.folder, drafts=7) as model:
        results = outcomes(model)
    assert [(each.tokens, each.logprobs, each.finish) for each in results] == [
        (each.tokens, each.logprobs, each.finish) for each in expected
    ]
    assert sum(each.finish == _core.Finish.STOP and each.accepted_tokens > 0 for each in results) > 3


def test_a_stream_has_the_tokens_of_generate(reference, twin, device):
    source = reference("llama")
    options = {"max_new_tokens": 50, "eos_token_id": [], "seed": 3, **SAMPLED}
    with load_with(source, device=device, reproducible=True) as model:
        expected = model.generate(source.prompt(9), **options).token_ids
    with load_with(source, device=device, reproducible=True, speculate=twin("llama"), drafts=4) as model:
        assert [token for piece in model.stream(source.prompt(9), **options) for token in piece.token_ids] == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("cache", [None, "fp8"])
@pytest.mark.parametrize("case", [*list(LARGE)[:6], "deepseek_v3", "gemma4"])
@pytest.mark.covering("case cache")
def test_runs_of_drafts_cross_the_chunks_of_attention(reference, device, case, cache, dtype):
    source, fixed = reference(case), {"device": device, "reproducible": True, "dtype": dtype, "kv_cache_dtype": cache}
    context = source.model.config.get_text_config().to_dict().get("max_position_embeddings", 1024)
    prompts = crowd(source, [length for length in (120, 245, 500, 3) if length + 24 < context])
    with load_with(source, **fixed) as model:
        expected = bits(generate(model, prompts, 24))
    with load_with(source, speculate=source.folder, drafts=6, **fixed) as model:
        assert bits(generate(model, prompts, 24)) == expected
        assert bits(generate(model, prompts[:1], 24)) == expected[:1]


@pytest.mark.parametrize("case", ["llama-256", "gemma2", "qwen3_5", "nemotron_h", "lfm2", "deepseek_v3"])
def test_the_default_mode_matches_transformers(reference, twin, device, case):
    source = reference(case)
    with load_with(source, device=device, speculate=twin(case), drafts=5) as model:
        assert decode_error(model, source, crowd(source), 20) < TOLERANCE
        assert model._engine.stats().accepted_tokens > 0


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
def test_quantised_weights_keep_their_bits(reference, twin, device, quantize):
    source = reference("llama-256")
    fixed = {"device": device, "reproducible": True, "dtype": "float16", "quantize": quantize}
    with load_with(source, **fixed) as model:
        expected = bits(generate(model, crowd(source)))
    with load_with(source, speculate=twin("llama-256"), drafts=7, tp=2, **fixed) as model:
        results = generate(model, crowd(source))
    assert bits(results) == expected
    assert totals(results)[1] > 0


@pytest.mark.parametrize("case", ["phi3-long_rope", "llama-dynamic_rope"])
def test_rotary_scaling_changes_where_it_would(reference, device, case):
    source, fixed = reference(case), {"device": device, "reproducible": True}
    prompts = crowd(source, (3, 10, 13, 14, 28))
    with load_with(source, **fixed) as model:
        expected = bits(generate(model, prompts, 70))
    with load_with(source, speculate=source.folder, drafts=7, **fixed) as model:
        assert bits(generate(model, prompts, 70)) == expected


@pytest.mark.parametrize("drafter", ["twin", "lookup"])
@pytest.mark.parametrize("case", ["llama", "gemma3_text-five_windows", "qwen3_5", "lfm2"])
def test_preemption_and_cached_prefixes_keep_the_bits(reference, twin, device, case, drafter):
    source, fixed = reference(case), {"device": device, "reproducible": True}
    prompts = [source.prompt(70) + source.prompt(5 + seed, seed) for seed in range(5)]

    def turns(model):
        first = generate(model, prompts, 130, **SAMPLED)
        return bits(first + generate(model, [a + b.token_ids + [1] for a, b in zip(prompts, first, strict=True)], 30))

    with load_with(source, **fixed) as model:
        expected = turns(model)
    fixed |= {"speculate": "lookup" if drafter == "lookup" else twin(case), "drafts": 6, "prefix_cache": True}
    with load_with(source, **fixed) as model:
        assert turns(model) == expected
        stats = model._engine.stats()
        assert stats.prefix_hit_tokens >= 5 * 128
    with load_with(source, **fixed) as model:
        generate(model, prompts[:1], 165)
        alone = model.memory()[0].kv_cache
    with load_with(source, kv_cache_bytes=alone, **fixed) as model:
        assert turns(model) == expected
        assert model._engine.stats().preemptions > 0


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (3, 1), (2, 2), (1, 4)])
@pytest.mark.parametrize("name", ["eagle3-speculators", "dflash-sliding", "dspark-speculators", "mtp"])
def test_heads_keep_the_bits_on_any_ranks(tmp_path, device, name, tp, pp):
    """With few tokens, random heads are often right."""
    if name == "mtp":
        source, speculate, pp = Mtp("qwen3_5", tmp_path, vocab_size=6).target, "mtp", min(pp, 2)
    else:
        source = Reference.saved(build_variant("llama", vocab_size=6, **DEEP), tmp_path / "model")
        speculate = build_heads(name, source, tmp_path / "heads", draft_vocab=5 if "spec" in name else 0).folder
    fixed, options = {"device": device, "reproducible": True}, {"do_sample": True, "temperature": 3.0}
    with load_with(source, **fixed) as model:
        expected = bits(generate(model, crowd(source), **options))
    with load_with(source, speculate=speculate, drafts=3, tp=tp, pp=pp, prefix_cache=True, **fixed) as model:
        results = generate(model, crowd(source), **options)
        assert bits(results) == expected
        assert bits(generate(model, crowd(source), **options)) == expected
        assert np.isfinite(model.logits(source.prompt(9))).all()
    drafted, accepted = totals(results)
    assert 0 < accepted < drafted


@pytest.mark.parametrize("pp", [1, 2])
def test_processes_draft_alike(reference, twin, device, pp):
    source = reference("llama")
    with load_with(source, device=device, reproducible=True) as model:
        expected = [each.token_ids for each in generate(model, [[1, 2, 3] * 9, [4]], 60, **SAMPLED)]
    for report in reports(run_ranks(device, 2, SCRIPTS / "speculate.py", source.folder, twin("llama"), device, pp)[0]):
        assert report["lookup"]["tokens"] == report["twin"]["tokens"] == expected
        assert report["twin"]["accepted"] > 0


def test_processes_with_unlike_heads_are_refused(device, tmp_path):
    """The heads have the same weights, and differ in one field of their configs."""
    source = Reference.saved(build_variant("llama", **DEEP), tmp_path / "model")
    changes = {
        "norm_before_residual": ("eagle3-speculators", False),
        "norm_output": ("eagle3-speculators", True),
        "mask_token_id": ("dflash-deepspec", 3),
        "is_causal": ("dflash-z_lab", True),
    }
    for field, (name, value) in changes.items():
        build_heads(name, source, tmp_path / field / "0")
        config = shutil.copytree(tmp_path / field / "0", tmp_path / field / "1") / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {field: value}))
    script, folders = SCRIPTS / "unlike_drafters.py", [tmp_path / field for field in changes]
    found = reports(run_ranks(device, 2, script, source.folder, device, *folders)[0])
    refusal = "ConfigError: ranks 0 and 1 have different drafters; give all the same speculate"
    assert found == [dict.fromkeys(changes, refusal)] * 2
