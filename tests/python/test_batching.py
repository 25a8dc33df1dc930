"""Batches, chunks, limits and the cache: no request can change another's result."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from reference import TOLERANCE, assert_matches, decode_error, error, load_with
from shardwise.errors import InputError, OutOfMemoryError

PAGE_BYTES = 64 * 2 * 2 * 4 * 16 * 4  # Of the tiny models: tokens, layers, K and V, heads, padded head, float32.


def test_one_engine_at_changing_batch_sizes(load, reference):
    neo = reference("gpt_neo")
    model = load(neo, tp=2)
    for batch in (1, 4, 2):
        assert decode_error(model, neo, [neo.prompt(12, seed=batch + row) for row in range(batch)], 8) < TOLERANCE


def test_two_models_share_a_process(load, reference):
    narrow, wide = reference("llama"), reference("llama-256")
    models = {id(source): load(source, tp=2) for source in (narrow, wide)}
    for source in (narrow, wide, narrow):
        assert_matches(models[id(source)], source)


@pytest.mark.parametrize("batch", [3, 17, 257])
def test_every_row_of_a_batch_matches(load, reference, batch):
    gptj = reference("gptj")
    prompts = [gptj.prompt(5 + row % 4, seed=row) for row in range(batch)]
    assert decode_error(load(gptj, tp=2), gptj, prompts, 8) < TOLERANCE


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_1500_sequences_run_at_once(reference, device, dtype):
    """The slots grow while the first request is running."""
    gptj, options = reference("gptj"), {"max_new_tokens": 6, "top_logprobs": 3, "logprobs": True}
    prompts = [[row % 50] for row in range(1500)]
    with load_with(gptj, device=device, tp=2, max_batched_tokens=2048, dtype=dtype, reproducible=True) as model:
        alone = model.generate([1], max_new_tokens=250).token_ids
        stream = model.stream([1], max_new_tokens=250)
        first = next(stream)
        together = model.generate(prompts, **options)
        assert [token for piece in (first, *stream) for token in piece.token_ids] == alone
        steps = model._engine.stats().steps
        assert model.generate(prompts, **options) == together
        assert model._engine.stats().steps - steps <= 7
        assert together == [model.generate(prompt, **options) for prompt in prompts[:50]] * 30


def test_unequal_prompts_generate_what_each_does_alone(load, reference):
    gptj = reference("gptj")
    prompts = [gptj.prompt(5, seed=1), gptj.prompt(8, seed=2)]
    together = load(gptj).generate(prompts, max_new_tokens=8)
    assert [out.token_ids for out in together] == [gptj.generate(prompt, max_new_tokens=8) for prompt in prompts]


def test_later_tokens_do_not_affect_earlier_positions(load, reference):
    gpt2 = reference("gpt2")
    model, prompt = load(gpt2), gpt2.prompt(9)
    assert error(model.logits(prompt + [0] * 23)[:9], model.logits(prompt)) < TOLERANCE


@pytest.mark.parametrize("max_batched_tokens", [1, 5, 64, 65])
@pytest.mark.parametrize("case", ["gpt2", "gpt_neo-window", "llama"])
def test_chunked_prefill(device, reference, case, max_batched_tokens):
    with load_with(reference(case), device=device, tp=2, max_batched_tokens=max_batched_tokens) as model:
        assert_matches(model, reference(case), length=140)


def test_the_whole_context_is_usable_by_default(load, reference):
    opt = reference("opt-2048")
    model = load(opt, tp=2)
    for length in (1500, 2048):
        assert error(model.logits(opt.prompt(length)), opt.logits(opt.prompt(length))) < TOLERANCE
    with pytest.raises(InputError, match=r"2049 tokens.*holds 2048"):
        model.logits(opt.prompt(2049))
    out = model.generate(opt.prompt(2040))
    assert (len(out.token_ids), out.finish_reason) == (8, "length")


@pytest.mark.parametrize("positions", [[-1], [0], [299, 3, -2, 3], list(range(1, 600, 2)), []])
def test_positions_pick_rows(load, reference, positions):
    opt = reference("opt-2048")
    prompt = opt.prompt(600)
    picked, expected = load(opt).logits(prompt, positions=positions), opt.logits(prompt)
    assert picked.dtype == np.float32
    np.testing.assert_allclose(picked, expected[positions], rtol=0, atol=TOLERANCE * np.abs(expected).max())


def test_a_cache_too_small_for_the_batch_still_serves_every_row(load, reference):
    gpt2 = reference("gpt2")
    model = load(gpt2, kv_cache_bytes=4 * PAGE_BYTES)
    assert decode_error(model, gpt2, [gpt2.prompt(50 + row, seed=row) for row in range(6)], 90) < TOLERANCE
    assert model.memory()[0].kv_cache == 4 * PAGE_BYTES


def test_a_cache_too_small_for_one_request_fails_only_that_request(load, reference):
    gpt2 = reference("gpt2")
    model = load(gpt2, kv_cache_bytes=2 * PAGE_BYTES)
    with pytest.raises(OutOfMemoryError, match=r"129 tokens.*capped at 128.*kv_cache_bytes"):
        model.generate(gpt2.prompt(129), max_new_tokens=1)
    stream, received = model.stream(gpt2.prompt(100), max_new_tokens=100), []
    with pytest.raises(MemoryError, match="129 tokens"):
        received.extend(token for chunk in stream for token in chunk.token_ids)
    assert received == gpt2.generate(gpt2.prompt(100), max_new_tokens=29)

    unlimited = model.generate(gpt2.prompt(100))
    assert (unlimited.token_ids, unlimited.finish_reason) == (received, "length")
    assert_matches(model, gpt2)


def test_threads_may_share_a_model(load, reference):
    llama = reference("llama")
    model = load(llama, tp=2)
    prompts = [llama.prompt(3 + 9 * row, seed=row) for row in range(12)]
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda prompt: model.generate(prompt, max_new_tokens=20).token_ids, prompts))
    assert outputs == [llama.generate(prompt, max_new_tokens=20) for prompt in prompts]


def test_an_idle_models_threads_sleep_and_are_never_woken(reference):
    def activity(threads):
        time.sleep(0.2)
        lines = [line for thread in threads for line in (thread / "status").read_text().splitlines()]
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    source, before = reference("llama"), set(Path("/proc/self/task").iterdir())
    with load_with(source, device="cpu", tp=2, threads=4) as model:
        model.generate([1, 2, 3], max_new_tokens=8)
        ours = set(Path("/proc/self/task").iterdir()) - before
        assert len(ours) >= 4
        looks = [activity(ours), activity(ours)]
        while looks[-1] != looks[-2] and len(looks) < 50:
            looks.append(activity(ours))
        assert looks[-1] == looks[-2] == activity(ours)
        assert sum("sleeping" in line for line in looks[-1]) == len(ours)
