"""`score` gives transformers' log-probabilities, and under reproducible=True the very bits that sampling reported."""

import numpy as np
import pytest
import torch

import servers
from reference import TOLERANCE, load_with
from shardwise.errors import ArgumentError, InputError
from test_prompts import HELLO, PAD, WORD, only, pretrained, saved  # noqa: F401 - fixtures

SAMPLED = {"do_sample": True, "eos_token_id": [], "logprobs": True, "max_new_tokens": 24, "seed": 0}
OPTIONS = {
    "plain": {"top_k": 0},
    "filtered": {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "top_logprobs": 3},
    "penalised": {"temperature": 0.5, "repetition_penalty": 1.3},
    "biased": {"sequence_bias": [[[3], 2.7], [[3, 4], 6.1]], "min_new_tokens": 5},
}


def bits(groups):
    return [[(one.token_ids, np.float32(one.logprobs).tobytes(), one.top_logprobs) for one in own] for own in groups]


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["llama", "qwen3_moe", "qwen3_5"])
def test_scores_have_the_bits_that_sampling_reported(reference, device, case, dtype, options):
    source, fixed = reference(case), {"device": device, "dtype": dtype, "reproducible": True}
    start = source.prompt(70)
    prompts = [start + source.prompt(9, seed=1) * 3, start + start[:20], [5], source.prompt(30, seed=2)]
    top = options.get("top_logprobs", 0)
    with load_with(source, tp=2, prefix_cache=True, speculate="lookup", drafts=3, **fixed) as model:
        sampled = model.generate(prompts, num_return_sequences=3, **SAMPLED, **options)
        stats = model._engine.stats()
        assert stats.prefix_hit_tokens > 0
        assert stats.drafted_tokens > 0 or case == "qwen3_5"
        assert bits(model.score(prompts, sampled, top_logprobs=top)) == bits(sampled)
    for split in ({"tp": 1}, {"tp": 3, "max_batched_tokens": 37}):
        with load_with(source, **split, **fixed) as model:
            assert bits(model.score(prompts[::-1], sampled[::-1], top_logprobs=top)) == bits(sampled[::-1])


def test_scores_are_those_of_transformers(load, reference):
    source = reference("llama")
    prompts = [source.prompt(length) for length in (1, 40, 200)]
    completions = [source.prompt(length, seed=1) for length in (7, 1, 56)]  # The last fills the context.
    scores = load(source, tp=2).score(iter(prompts), map(np.array, completions), top_logprobs=2)
    for prompt, completion, score in zip(prompts, completions, scores, strict=True):
        expected = torch.as_tensor(source.logits(prompt + completion))[len(prompt) - 1 : -1].log_softmax(-1)
        assert score.token_ids == completion
        bound = TOLERANCE * float(expected.abs().max())
        np.testing.assert_allclose(score.logprobs, expected[range(len(completion)), completion], rtol=0, atol=bound)
        assert [list(top) for top in score.top_logprobs] == expected.topk(2).indices.tolist()


@pytest.fixture
def model(load, saved):  # noqa: F811
    return load(saved, reproducible=True)


@pytest.mark.parametrize("prompt", ["b", HELLO, [*HELLO, {"role": "assistant", "content": "b"}]])
def test_a_generated_text_is_scored_as_its_tokens(model, prompt):
    """SentencePiece's word mark is a space, except at the start of a reply."""
    out = model.generate(prompt, logprobs=True, **only(WORD))
    assert bits([model.score(prompt, [out.text, out.token_ids, out])]) == bits([[out] * 3])


@pytest.mark.parametrize("text", ["ab", " ab", "\nab", "  é"])
def test_a_text_completion_gets_no_start_token_and_no_space(model, pretrained, text):  # noqa: F811
    ids = model.score("b", text).token_ids
    assert pretrained.decode(pretrained.encode("b") + ids) == pretrained.decode(pretrained.encode("b")) + text


def test_white_space_that_merges_with_a_newline_is_still_encoded_apart(load, tmp_path):
    tiny, words = servers.save_tiny(tmp_path / "tiny"), servers.tokenizer()
    words.add_tokens(["\n\n"])
    model = load(servers.with_files(tiny, tmp_path, words=words))
    assert model.score("a", "\nb").token_ids == words.encode("\nb")


def test_a_prompts_padding_is_removed_as_in_generate_and_other_options_are_refused(model):
    padded, plain = [PAD, PAD, WORD], model.score([WORD], [PAD, WORD])
    assert plain.token_ids == [PAD, WORD]
    assert model.score(padded, [PAD, WORD]) == plain != model.score(padded, [PAD, WORD], pad_token_id=None)
    with pytest.raises(ArgumentError, match="regex is not an option of score"):
        model.score("a", "b", regex="b")


def test_an_empty_completion_has_no_logprobs(model):
    empty, (also_empty, full) = model.score(["a", "b"], [[], ["", [WORD]]])
    assert (empty.logprobs, also_empty.logprobs, full) == ([], [], model.score("b", [WORD]))
    assert model.score("a", "").token_ids == []


@pytest.mark.parametrize(
    ("prompts", "completions", "error", "message"),
    [
        ([[1], [2]], [[1]], InputError, "completions has 1 rows for 2 prompts"),
        ([[1], [2]], "ab", ArgumentError, "completions='ab' is a str"),
        ([[1], [2]], None, ArgumentError, "completions=None"),
        ([[1], [2]], [[1], None], ArgumentError, "prompt 1: completion=None"),
        ([[1], [2]], [[1], [999]], InputError, "prompt 1: token id 999"),
        ([[1], []], [[1], [1]], InputError, "prompt 1: the prompt is empty"),
        ([[1], [1] * 200], [[1], [1] * 57], InputError, "prompt 1: the prompt and its completion have 257 tokens"),
    ],
)
def test_a_bad_pair_is_named_before_any_runs(model, prompts, completions, error, message):
    with pytest.raises(error, match=f"^{message}"):
        model.score(prompts, completions)
    assert model._engine.stats().steps == 0
