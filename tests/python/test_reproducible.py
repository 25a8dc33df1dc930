"""reproducible=True: the same bytes, however the work is cut up."""

import hashlib
import random

import numpy as np
import pytest

import shardwise
from cases import FAMILIES, LARGE, RECENT
from processes import SCRIPTS, reports, run_ranks
from reference import assert_matches, decode, load_with
from shardwise import _core
from test_plan import plan

# Every family, with head counts that divide nothing, and sizes that fill the widest tiles.
CASES = [*FAMILIES, "gpt2-head_64", "bloom-head_80", "llama-cut_groups", "gptj-12_heads", "opt-post_norm_projected"]
CASES += RECENT
SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2}


def outcome(model, prompt, crowd=(), place=0):
    """The bytes of decoding and of seeded sampling for a prompt, at some place among others."""
    batch = [*crowd[:place], prompt, *crowd[place:]]
    tokens, logits = decode(model, batch, 6)[place]
    assert model.logits(prompt + tokens[:-1], positions=range(-6, 0)).tobytes() == logits.tobytes()
    sampled = model.generate(batch, max_new_tokens=6, logprobs=True, seed=[7] * len(batch), **SAMPLING)[place]
    return logits.tobytes(), sampled.token_ids, np.float32(sampled.logprobs).tobytes()


@pytest.mark.parametrize("draw", range(4))
@pytest.mark.parametrize("dtype", list(_core.DType.__members__))
@pytest.mark.parametrize("case", CASES)
@pytest.mark.covering("case dtype")
def test_nothing_but_the_request_decides_its_bits(reference, monkeypatch, device, case, dtype, draw):
    source, chance = reference(case), random.Random(f"{case} {dtype} {draw}")

    def number(least, most):
        return chance.choice([least, most]) if chance.random() < 0.2 else chance.randint(least, most)

    monkeypatch.setenv("SHARDWISE_GPU_KERNELS", chance.choice(["sm_90", "sm_90", "sm_80", "sm_60"]))
    monkeypatch.setenv("SHARDWISE_CPU_KERNELS", chance.choice(_core.cpu_kernel_sets()))
    fixed = {"device": device, "reproducible": True, "dtype": dtype}
    prompt = source.prompt(number(1, 200))
    with load_with(source, threads=1, **fixed) as model:
        alone = outcome(model, prompt)

    turn = 3 * CASES.index(case) + list(_core.DType.__members__).index(dtype) + draw  # Rank counts take turns.
    ranks = 2 + turn % (min(source.model.config.num_attention_heads, 8) - 1)
    crowd = [source.prompt(number(1, 70), seed) for seed in range(number(0, 30))]
    with load_with(source, tp=ranks, threads=number(1, 9), max_batched_tokens=number(0, 100), **fixed) as model:
        assert outcome(model, prompt, crowd, number(0, len(crowd))) == alone


@pytest.mark.parametrize(("dtype", "max_batched_tokens"), [("float16", 0), ("bfloat16", 100)])
@pytest.mark.parametrize("case", LARGE)
@pytest.mark.covering
def test_long_prompts_in_large_crowds(reference, device, case, dtype, max_batched_tokens):
    """Crosses attention's chunks and window, at every head size, and decodes more than a tile of rows."""
    source, fixed = reference(case), {"device": device, "reproducible": True, "dtype": dtype}
    prompt, crowd = source.prompt(509), [source.prompt(1, seed) for seed in range(max_batched_tokens // 2 or 140)]
    with load_with(source, **fixed) as model:
        alone = outcome(model, prompt)
    with load_with(source, tp=2, max_batched_tokens=max_batched_tokens, **fixed) as model:
        assert outcome(model, prompt, crowd, 3) == alone


@pytest.mark.parametrize(("dtype", "kernels"), [("float32", "sm_90"), ("float16", "sm_80"), ("bfloat16", "sm_60")])
@pytest.mark.parametrize("case", ["gptj-head_256", "llama-group_12"])
def test_large_products_without_hoppers_tiles(reference, monkeypatch, gpu, case, dtype, kernels):
    monkeypatch.setenv("SHARDWISE_GPU_KERNELS", kernels)
    source, fixed = reference(case), {"device": gpu, "reproducible": True, "dtype": dtype}
    with load_with(source, max_batched_tokens=8, **fixed) as model:
        alone = outcome(model, source.prompt(1001))
    with load_with(source, tp=min(source.model.config.num_attention_heads, 3), **fixed) as model:
        assert outcome(model, source.prompt(1001)) == alone


@pytest.mark.parametrize("count", [7, 10])
@pytest.mark.parametrize("case", ["llama-wide_mlp", "mixtral-wide"])
def test_steps_of_several_strips_of_tiles(reference, gpu, case, count):
    """Seven prompts make strips of six and five tiles, and ten make two of eight."""
    source = reference(case)
    prompts = [source.prompt(200, seed) for seed in range(count)]
    with load_with(source, device=gpu, reproducible=True, dtype="float16") as model:
        together = [logits.tobytes() for _, logits in decode(model, prompts, 2)]
        assert together == [decode(model, [prompt], 2)[0][1].tobytes() for prompt in prompts]


def test_a_request_that_gave_up_its_pages_keeps_its_bits(reference, device):
    source, options = reference("llama-256"), {"device": device, "reproducible": True, "tp": 3}
    prompts = [source.prompt(60, seed) for seed in range(4)]
    with load_with(source, **options) as model:
        alone = [decode(model, [prompt], 80)[0][1].tobytes() for prompt in prompts]
        four_pages = 4 * 64 * 2 * 4 * 2 * 32 * 4  # Of the 12 that they come to need.
    with load_with(source, kv_cache_bytes=four_pages, **options) as model:
        assert [logits.tobytes() for _, logits in decode(model, prompts, 80)] == alone


def test_processes_give_the_bits_of_threads(reference, device):
    source = reference("gptj-12_heads")
    with shardwise.load(source.folder, device=device, dtype="float16", reproducible=True) as model:
        logits = hashlib.sha256(model.logits(range(100)).tobytes()).hexdigest()
        tokens = model.generate([5], max_new_tokens=20, do_sample=True, seed=3).token_ids
    found = reports(run_ranks(device, 3, SCRIPTS / "reproducible.py", source.folder, device)[0])
    assert found == [{"logits": logits, "tokens": tokens}] * 3


@pytest.mark.parametrize(("case", "ranks"), [("bloom-head_80", 3), ("gpt2-5_heads", 5), ("llama-cut_groups", 7)])
def test_uneven_shards_are_right_planned_and_saved(reference, device, tmp_path, case, ranks):
    source = reference(case)
    planned = plan(source.folder, "--device", device, "--tp", ranks, "--reproducible")["ranks"]
    with shardwise.load(source.folder, device=device, tp=ranks, reproducible=True) as model:
        assert_matches(model, source)
        assert [use.weights for use in model.memory()] == [use["weights"] for use in planned]
        model.save(tmp_path)
        with shardwise.load(tmp_path, device=device, tp=2, reproducible=True) as saved:
            assert saved.logits([1, 2, 3]).tobytes() == model.logits([1, 2, 3]).tobytes()


def test_without_the_flag_a_lone_request_repeats(reference, load):
    source = reference("gptj-12_heads")
    models = [load(source, tp=3, dtype="float16", threads=6) for _ in range(2)]
    assert len({decode(model, [source.prompt(150)], 20)[0][1].tobytes() for model in models * 3}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tp": 9}, "tp=9 cannot be reproducible.*use tp=8 or fewer"), ({"reproducible": "no"}, "give True or False")],
)
def test_refusals(reference, options, message):
    with pytest.raises(shardwise.Error, match=message):
        shardwise.load(reference("gptj-12_heads").folder, **{"device": "cpu", "reproducible": True, **options})
