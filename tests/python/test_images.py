"""Chats with images give transformers' results, however the engine runs them."""

import pytest

from image_models import SEEING, UNWRITTEN, bits, chat, decode_chats, photo, worst_error
from reference import TOLERANCE, error, load_with
from shardwise.verify.fp8_cache import rounding_caches

pytest_plugins = ["image_fixtures"]
pytestmark = pytest.mark.usefixtures("exact_convolutions")

# One of each way in which images enter: both ways in all layers or in windows, in rows, in depth, and beside n-grams.
KINDS = ["gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen4_moe"]
WIDE, TALL, SMALL = photo(44, 28), photo(20, 40, seed=1), photo(9, 13, seed=2)
CHATS = [
    chat("Compare ", WIDE, " with\n", TALL, SMALL, "please."),
    chat("There is no image in this one."),
    chat(TALL, "What is it?"),
]


def cache_bytes(source, pages, **options):
    with load_with(source, kv_cache_bytes=2**24, **options) as model:
        return pages * (2**24 // model._engine.stats().page_capacity)


@pytest.mark.parametrize("name", SEEING)
def test_several_images_have_the_logits_and_tokens_of_transformers(load, seeing, name):
    source = seeing(name)
    model = load(source)
    assert worst_error(source, CHATS, decode_chats(model, CHATS, 5)) < TOLERANCE
    options = {"max_new_tokens": 5, "suppress_tokens": UNWRITTEN}
    expected = source.generate(CHATS[0], 5)
    assert model.generate(messages=CHATS, **options)[0].token_ids == expected
    assert [token for piece in model.stream(messages=CHATS[0], **options) for token in piece.token_ids] == expected


@pytest.mark.parametrize(("tp", "pp", "step"), [(3, 1, 16), (1, 2, 100), (2, 2, 7)])
@pytest.mark.parametrize("name", SEEING)
@pytest.mark.covering
def test_an_image_crosses_the_edges_of_steps_on_any_ranks(seeing, device, name, tp, pp, step):
    """Gemma's images are longer than the shorter steps, and than the window."""
    source = seeing(name)
    pp = 1 if getattr(source.model.config.text_config, "num_kv_shared_layers", 0) else pp
    with load_with(source, device=device, tp=tp, pp=pp, max_batched_tokens=step) as model:
        assert worst_error(source, CHATS, decode_chats(model, CHATS, 4)) < TOLERANCE


@pytest.mark.parametrize("cache", [None, "fp8"])
@pytest.mark.parametrize("name", [*KINDS, "gemma4-512"])
@pytest.mark.covering
def test_reproducible_gives_the_same_bits_on_any_ranks_and_in_any_batch(seeing, device, name, cache):
    source = seeing(name)
    options = {"device": device, "reproducible": True, "dtype": "bfloat16", "kv_cache_dtype": cache}
    with load_with(source, **options) as model:
        expected = [bits(decode_chats(model, [messages], 4))[0] for messages in CHATS]
    for split in ({"tp": 3, "max_batched_tokens": 24}, {"tp": 2, "pp": 1 if name == "gemma4" else 2}):
        with load_with(source, **options, **split) as model:
            assert bits(decode_chats(model, CHATS, 4)) == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", [*KINDS[:-1], "gemma4-512", "gemma4_unified", "qwen2_5_vl", "qwen3_5"])
@pytest.mark.covering
def test_16_bits_are_as_close_to_float32_as_in_transformers(load, seeing, name, dtype):
    source, chats = seeing(name), CHATS[::2]
    decoded, theirs = decode_chats(load(source, dtype=dtype, tp=2), chats, 6), source.in_type(dtype)
    their_results = [(tokens, theirs.logits(c, tokens)) for c, (tokens, _) in zip(chats, decoded, strict=True)]
    assert worst_error(source, chats, decoded) < 2 * worst_error(source, chats, their_results)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_an_fp8_cache_rounds_as_it_does_for_text(load, seeing, name):
    source = seeing(name)
    ((tokens, logits),) = decode_chats(load(source, kv_cache_dtype="fp8"), CHATS[2:], 4)
    with rounding_caches():
        rounded = source.logits(CHATS[2], tokens)
    # A value near the middle of two codes may round the other way, so the two are not equal.
    assert error(logits, rounded) < error(source.logits(CHATS[2], tokens), rounded) / 4


@pytest.mark.parametrize("name", KINDS)
def test_a_second_question_runs_neither_the_tower_nor_the_images_tokens(load, seeing, tower_runs, name):
    source = seeing(name)
    model, filler = load(source, prefix_cache=True, tp=2), "Look at it closely. " * 4

    def tokens_reused(image, question):
        before, chats = model._engine.stats().prefix_hit_tokens, [chat(image, filler + question)]
        assert worst_error(source, chats, decode_chats(model, chats, 3)) < TOLERANCE
        return model._engine.stats().prefix_hit_tokens - before

    assert tokens_reused(WIDE, "What is it?") == 0
    assert tokens_reused(WIDE.copy(), "Where is it?") >= source.inputs(chat(WIDE))["input_ids"].shape[1] - 12
    assert len(tower_runs) == 1
    assert tokens_reused(photo(44, 28, seed=9), "What is it?") <= len("_user\n\n_")
    assert len(tower_runs) == 2


def test_a_recurrent_state_is_kept_at_an_images_end_however_long_the_question(load, seeing):
    source = seeing("qwen3_5")
    model = load(source, prefix_cache=True)
    for question in ("What is it? " * 20, "Where is it?"):
        chats = [chat(WIDE, question)]
        assert worst_error(source, chats, decode_chats(model, chats, 3)) < TOLERANCE
    assert model._engine.stats().prefix_hit_tokens == 64  # Of its 77.


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.covering
def test_a_preempted_chat_sees_its_image_again(seeing, device, name, prefix_cache):
    source, chats = seeing(name), [chat(photo(44, 28, seed), "Go on.") for seed in range(3)]
    options = {"device": device, "max_batched_tokens": 32, "prefix_cache": prefix_cache}
    for pages in range(6, 60):  # Each model has its own need, and the tightest cache that runs two at once preempts.
        with load_with(source, kv_cache_bytes=cache_bytes(source, pages, **options), **options) as model:
            if model._engine.stats().token_capacity < 260:
                continue
            decoded = decode_chats(model, chats, 130)
            if model._engine.stats().preemptions:
                break
    else:
        pytest.fail("no chat was preempted")
    assert worst_error(source, chats, decoded) < TOLERANCE


@pytest.mark.parametrize("drafter", ["lookup", "model"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.covering
def test_drafts_change_no_bit(seeing, device, name, drafter):
    source, options = seeing(name), {"device": device, "reproducible": True, "tp": 2}
    with load_with(source, **options) as model:
        expected = bits(decode_chats(model, CHATS, 24))
    speculate = seeing("qwen2_5_vl").folder if drafter == "model" else drafter
    with load_with(source, speculate=speculate, drafts=3, **options) as model:
        assert bits(decode_chats(model, CHATS, 24)) == expected
        assert model._engine.stats().drafted_tokens > 0
