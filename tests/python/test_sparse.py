"""Sparse attention gives transformers' results far beyond its budget, however the engine runs it."""

import functools

import numpy as np
import pytest
import torch

from cases import SPARSE
from drafters import build_variant
from reference import TOLERANCE, Reference, decode, decode_error, error, fed_back, load_with
from test_plan import plan

LONG = 700  # Some 60 times the budgets.


class ClosestChoice(torch.overrides.TorchFunctionMode):
    """Finds the least share of the best score by which a chosen key or expert has beaten one that was not."""

    margin = 1.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk) and 0 < (count := result[0].shape[-1]) < args[0].shape[-1]:
            best = args[0].topk(count + 1).values
            margins = (best[..., -2] - best[..., -1]) / best[..., 0].abs()
            self.margin = min(self.margin, margins.nan_to_num(1, 1, 1).min().item())
        return result


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """A model with a prompt, its greedy tokens and the logits of both, in which float32's noise decides no choice."""

    @functools.cache
    def make(case):
        source = Reference.saved(build_variant(case, max_position_embeddings=1024), tmp_path_factory.mktemp(case))
        for seed in range(100):
            prompt = source.prompt(LONG, seed)
            tokens = source.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)
            with ClosestChoice() as closest:
                logits = source.logits(prompt + tokens)
            if closest.margin > 32 * 2**-23:
                return source, prompt, tokens, logits
        raise AssertionError("every prompt has a near tie")

    return make


@pytest.mark.parametrize(("tp", "step"), [(1, 0), (3, 67), (2, 5)])
@pytest.mark.parametrize("case", SPARSE)
@pytest.mark.covering
def test_a_long_prompt_and_its_tokens_match(long_run, device, case, tp, step):
    source, prompt, tokens, logits = long_run(case)
    with load_with(source, device=device, tp=tp, max_batched_tokens=step) as model:
        assert error(model.logits(prompt + tokens), logits) < TOLERANCE
        assert decode(model, [prompt], len(tokens))[0][0] == tokens


@pytest.mark.parametrize("case", SPARSE)
def test_attending_to_all_keys_would_be_noticed(reference, case):
    budget = {"indexer_budget": 256} if case.startswith("qwen") else {"index_topk": 256}
    source, dense = reference(case), Reference(build_variant(case, **budget), None)
    assert error(dense.logits(source.prompt(70)), source.logits(source.prompt(70))) > 10 * TOLERANCE


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("case", SPARSE)
@pytest.mark.covering
def test_a_preempted_sequence_chooses_its_keys_again(reference, device, case, prefix_cache):
    source = reference(case)
    (planned,) = plan(source.folder, "--device", device, "--dtype", "float32", "--length", 200)["ranks"]
    with load_with(source, device=device, kv_cache_bytes=planned["kv_cache"], prefix_cache=prefix_cache) as model:
        assert decode_error(model, source, [source.prompt(30, seed) for seed in range(4)], 170) < TOLERANCE
        assert model._engine.stats().preemptions > 0


@pytest.mark.parametrize("case", SPARSE)
def test_all_ranks_choose_the_same_keys_among_equals(device, tmp_path, case):
    """One index head scores half of the keys 0, and the budget takes most. Another choice changes the bits."""
    qwens = {"indexer_n_heads": 1, "indexer_budget": 64}
    others = {"index_n_heads": 1, "index_topk": 16 if case == "deepseek_v4" else 64}
    source = Reference.saved(build_variant(case, **qwens if case.startswith("qwen") else others), tmp_path)
    found = []
    for tp in (1, 2, 3):
        with load_with(source, device=device, tp=tp, dtype="bfloat16", reproducible=True) as model:
            found.append(decode(model, [source.prompt(80)], 20)[0][1].tobytes())
    assert found[1:] == found[:1] * 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", [*SPARSE, "kimi_linear"])
@pytest.mark.covering
def test_16_bits_are_as_close_to_float32_as_in_transformers(load, reference, case, dtype):
    """By the median over many short sequences: a choice that rounding changes spoils all that follows it."""
    source = reference(case)
    prompts = [source.prompt(16, seed) for seed in range(32)]
    decoded = decode(model := load(source, dtype=dtype, tp=2), prompts, 8)
    narrow, ids = source.in_type(dtype, "cpu"), fed_back(prompts, decoded)
    narrow.model.set_experts_implementation("eager")  # The default takes only rows of whole 16 bytes.
    exact = np.stack(source.logits_of_each(ids))[:, -8:]

    def usual_error(logits):
        return np.median(np.abs(np.stack(logits)[:, -8:] - exact).max(axis=2))

    ours = max(usual_error([logits for _, logits in decoded]), usual_error([model.logits(each) for each in ids]))
    assert ours < 2 * usual_error(narrow.logits_of_each(ids))
