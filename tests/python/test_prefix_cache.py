"""prefix_cache=True skips work, and changes no result."""

import pytest

from cases import FAMILIES, RECENT, RECURRENT
from reference import TOLERANCE, decode, decode_error, load_with
from shardwise.errors import OutOfMemoryError
from test_batching import PAGE_BYTES
from test_reproducible import outcome


def hits(model):
    return model._engine.stats().prefix_hit_tokens


@pytest.mark.parametrize("case", [*FAMILIES, *(case for case in RECENT if case not in RECURRENT)])
def test_a_shared_start_matches_transformers(load, reference, case):
    source = reference(case)
    model, start = load(source, tp=2, prefix_cache=True), source.prompt(140)
    assert decode_error(model, source, [start, [*start[:130], 5, 6], start[:128], start[1:]], 4) < TOLERANCE
    assert hits(model) == 128 + 112  # The last token is always run.


def test_it_is_off_unless_asked_for(load, reference):
    model = load(reference("llama"))
    for _ in range(2):
        model.generate([1] * 100, max_new_tokens=1)
    assert hits(model) == 0


@pytest.mark.parametrize(("new_tokens", "found"), [(6, 0), (7, 16), (100, 96), (130, 128)])
def test_a_conversation_finds_its_own_answers(load, reference, new_tokens, found):
    source = reference("gpt2")
    model, history = load(source, tp=2, prefix_cache=True), source.prompt(10)
    history += model.generate(history, max_new_tokens=new_tokens).token_ids
    assert decode_error(model, source, [[*history, 3]], 4) < TOLERANCE
    assert hits(model) == found


@pytest.mark.parametrize("case", ["llama-dynamic_rope", "phi3-long_rope"])
def test_keys_that_depend_on_the_prompts_length_are_not_mixed(load, reference, case):
    source = reference(case)
    cached, plain = (load(source, reproducible=True, prefix_cache=on) for on in (True, False))
    for length in (66, 100, 66, 90, 100, 67):
        ours, wanted = (decode(model, [source.prompt(100)[:length]], 8)[0][1] for model in (cached, plain))
        assert ours.tobytes() == wanted.tobytes(), length
    assert hits(cached) >= 128


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_hits_and_preemption_keep_the_bits(reference, device, dtype):
    source, fixed = reference("gpt2"), {"device": device, "reproducible": True, "dtype": dtype}
    prompt, crowd = source.prompt(190), [source.prompt(60 + seed, seed % 3) for seed in range(12)]
    with load_with(source, **fixed) as model:
        alone = outcome(model, prompt)
    cap = 6 * PAGE_BYTES // (1 if dtype == "float32" else 2)
    with load_with(source, prefix_cache=True, kv_cache_bytes=cap, **fixed) as model:
        assert [outcome(model, prompt, crowd, 2), outcome(model, prompt)] == [alone, alone]
        assert hits(model) >= 128
        assert model._engine.stats().preemptions > 0


def test_cached_pages_give_way(load, reference):
    source = reference("gpt2")
    model = load(source, prefix_cache=True, kv_cache_bytes=3 * PAGE_BYTES)
    for seed in range(3):
        assert decode_error(model, source, [source.prompt(180, seed)], 4) < TOLERANCE
    with pytest.raises(OutOfMemoryError, match="capped at 192"):
        model.generate(source.prompt(200, 2), max_new_tokens=1)
    assert model.logits(source.prompt(192)).shape == (192, 131)
