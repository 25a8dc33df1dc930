"""Sampling draws from the distribution that transformers' logits processors define."""

import numpy as np
import pytest
import torch
import transformers

import shardwise
from processes import SCRIPTS, reports, run_ranks
from shardwise import _core
from shardwise.errors import InputError

PROMPT = [3, 14, 15, 92, 65, 3]
DRAWS = 4000
FILTERS = [
    {},
    {"temperature": 0.3},
    {"top_k": 5},
    {"top_k": 1500, "temperature": 0.5},
    {"top_p": 0.6, "temperature": 0.3},
    {"top_p": 0.9, "temperature": 2.0},
    {"min_p": 0.3},
    {"top_k": 20, "top_p": 0.7, "min_p": 0.1, "temperature": 1.5, "repetition_penalty": 3.0},
]


def expected_probabilities(reference, options):
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(reference.logits(PROMPT)[-1:], dtype=torch.float64)
    for name, processor in processors.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([PROMPT]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("case", ["gpt2", "gpt2-vocabulary"])
def test_distribution(load, reference, case, options):
    expected = expected_probabilities(reference(case), options)
    outputs = load(reference(case), tp=2).generate(
        PROMPT, max_new_tokens=1, do_sample=True, num_return_sequences=DRAWS, seed=0, **options
    )
    counts = np.bincount([out.token_ids[0] for out in outputs], minlength=len(expected))
    assert counts[expected == 0].sum() == 0
    assert (counts[expected > 20 / DRAWS] > 0).all()
    # A true sample's cumulative share strays by 2.5 / sqrt(n) less than once in 100,000 times.
    for order in (np.argsort(expected), np.arange(len(expected))):
        assert np.abs(np.cumsum((counts / DRAWS - expected)[order])).max() < 2.5 / DRAWS**0.5


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-20}], ids=str)
def test_the_narrowest_filters_are_greedy(load, reference, options):
    llama = reference("llama")
    out = load(llama).generate(PROMPT, max_new_tokens=20, do_sample=True, **options)
    assert out.token_ids == llama.generate(PROMPT, max_new_tokens=20)


@pytest.mark.parametrize("penalty", [0.7, 1.5])
def test_repetition_penalty_gives_transformers_tokens(load, reference, penalty):
    gpt2 = reference("gpt2")
    out = load(gpt2, tp=2).generate(PROMPT, max_new_tokens=60, repetition_penalty=penalty)
    assert out.token_ids == gpt2.generate(PROMPT, max_new_tokens=60, repetition_penalty=penalty)
    assert out.token_ids != gpt2.generate(PROMPT, max_new_tokens=60)


def make_request(sampling=None, **fields):
    request = _core.RequestSpec()
    for target, values in ((request, fields), (request.sampling, sampling or {})):
        for name, value in values.items():
            setattr(target, name, value)
    return request


def run_request(model, sampling=None, **fields):
    return model._engine.submit([make_request(sampling, **fields)])[0].result()


@pytest.mark.parametrize("case", ["gpt2", "gpt2-vocabulary"])
def test_split_logits_give_the_tokens_of_one_rank_in_a_mixed_batch(load, reference, case):
    """Requests end one by one, so the steps have a few whole rows, only those, or none."""
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2}
    top_k = {"temperature": 1.5, "top_k": 50}
    shortlisted = [
        ({}, {}),
        (penalties, {"logit_bias": {3: 2.5, 130: 3}}),
        ({"temperature": 0.8}, {}),
        ({"temperature": 0.2, **penalties}, {"end_tokens": [7], "min_new_tokens": 99}),
        (top_k, {}),
        ({**top_k, "top_k": 64, "top_p": 0.7, "min_p": 0.1, **penalties}, {}),
    ]
    whole = [({"temperature": 1, "top_p": 0.8}, {}), (top_k, {"logprobs": True}), ({}, {"top_logprobs": 2})]

    def results(model, kinds):
        requests = [
            make_request(sampling, prompt=PROMPT[index % 4 :], seed=index, max_new_tokens=8 + 3 * index, **fields)
            for index, (sampling, fields) in enumerate(kinds)
        ]
        outputs = [request.result() for request in model._engine.submit(requests)]
        return [(out.tokens, out.logprobs) for out in outputs]

    one, three = (load(reference(case), tp=tp, reproducible=True) for tp in (1, 3))
    for kinds in (whole + shortlisted, shortlisted + whole, shortlisted[::-1]):
        assert results(three, kinds) == results(one, kinds)


def test_only_requests_that_need_whole_rows_make_room_for_them(load, reference):
    model = load(reference("gpt2-vocabulary"), tp=3)

    def workspace_after(**options):
        model.generate([[5]] * 64, max_new_tokens=2, do_sample=True, seed=0, **options)
        return model.memory()[0].workspace

    shortlists = workspace_after(top_k=50, top_p=0.9)
    assert workspace_after(top_k=0, top_p=0.9) - shortlists >= 64 * 20011 * 4


@pytest.mark.parametrize(
    ("frequency", "presence", "repetition", "bias"),
    [(0.3, 0, 1, {}), (0, 0.8, 1, {}), (-0.05, 0.4, 1.3, {3: 2.5, 130: 3, 0: -100}), (0, 0, 1, {17: 100})],
)
def test_counted_penalties_and_biases(load, reference, frequency, presence, repetition, bias):
    gpt2, steps = reference("gpt2"), 90
    sampling = {"frequency_penalty": frequency, "presence_penalty": presence, "repetition_penalty": repetition}
    out = run_request(load(gpt2, tp=2), sampling, prompt=PROMPT, max_new_tokens=steps, logit_bias=bias, logprobs=True)
    logits = torch.tensor(gpt2.logits(PROMPT + out.tokens[:-1])[-steps:])
    np.testing.assert_allclose(out.logprobs, logits.log_softmax(-1)[range(steps), out.tokens], atol=1e-4)
    assert out.tokens != logits.argmax(-1).tolist()

    repeat = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))
    for step, token in enumerate(out.tokens):
        counts = torch.bincount(torch.tensor(out.tokens[:step], dtype=torch.long), minlength=131)
        scores = repeat(torch.tensor([PROMPT + out.tokens[:step]]), logits[step : step + 1])[0]
        scores = scores - frequency * counts - presence * (counts > 0)
        scores[list(bias)] += torch.tensor(list(bias.values()))
        assert token == scores.argmax(), step


def test_the_logprobs_of_a_prompt(load, reference):
    source = reference("opt-2048")
    model, prompt = load(source, tp=2), source.prompt(300)
    expected = torch.tensor(source.logits(prompt)[:-1]).log_softmax(-1)
    for top in (0, 2):
        out = run_request(model, prompt=prompt, scored_positions=range(299), logprobs=True, top_logprobs=top)
        assert out.tokens == prompt[1:]
        np.testing.assert_allclose(out.logprobs, expected[range(299), prompt[1:]], atol=1e-4)
    assert [[entry.token for entry in step] for step in out.top_logprobs] == expected.topk(2).indices.tolist()
    with pytest.raises(InputError, match="only if a token follows"):
        run_request(model, prompt=prompt, scored_positions=[299], logprobs=True)


def test_a_seed_belongs_to_its_request(load, reference):
    options = {"max_new_tokens": 30, "do_sample": True, "top_p": 0.95, "temperature": 1.5}
    model = load(reference("llama"))
    alone = model.generate(PROMPT, seed=7, **options)
    assert model.generate([[9] * 40, PROMPT, [1]], seed=[1, 7, 7], **options)[1] == alone
    assert load(reference("llama"), tp=3).generate(PROMPT, seed=7, **options) == alone
    assert model.generate(PROMPT, seed=8, **options) != alone
    assert model.generate(PROMPT, **options) != model.generate(PROMPT, **options)


def test_every_process_draws_its_columns_with_the_seed_of_rank_0(load, reference, device):
    llama = reference("llama")
    alone = load(llama, reproducible=True).generate([5], max_new_tokens=20, do_sample=True, seed=0)
    assert (
        reports(run_ranks(device, 2, SCRIPTS / "seeds.py", llama.folder, device)[0])
        == [{"tokens": alone.token_ids}] * 2
    )


def test_each_prompt_of_a_list_has_its_own_draws(load, reference):
    model, options = load(reference("llama")), {"max_new_tokens": 8, "do_sample": True, "temperature": 9.0, "seed": 0}
    groups = model.generate([PROMPT] * 20, num_return_sequences=3, **options)
    assert len({tuple(out.token_ids) for group in groups for out in group}) == 60
    assert groups[0] == model.generate(PROMPT, num_return_sequences=3, **options)
    with pytest.raises(InputError, match="2 seeds for 3 prompts"):
        model.generate([PROMPT] * 3, **options | {"seed": [1, 2]})


def test_the_gpu_draws_what_the_cpu_draws(gpu, reference):
    folder = reference("gpt2-vocabulary").folder
    with shardwise.load(folder, device="cpu") as cpu, shardwise.load(folder, device=gpu) as cuda:
        for options in FILTERS:
            common = {"max_new_tokens": 10, "do_sample": True, "seed": 1, **options}
            assert cuda.generate(PROMPT, **common) == cpu.generate(PROMPT, **common)


def test_several_completions(load, reference):
    model = load(reference("llama"))
    outputs = model.generate([PROMPT, [1]], max_new_tokens=12, do_sample=True, num_return_sequences=3, seed=0)
    assert [len(group) for group in outputs] == [3, 3]
    assert len({tuple(out.token_ids) for group in outputs for out in group}) == 6
    with pytest.raises(InputError, match="do_sample=True"):
        model.generate(PROMPT, num_return_sequences=3)


def test_logprobs_come_before_every_filter(load, reference):
    gpt2 = reference("gpt2")
    options = {"do_sample": True, "temperature": 0.7, "top_k": 4, "repetition_penalty": 1.1, "seed": 0}
    out = load(gpt2, tp=2).generate(PROMPT, max_new_tokens=40, logprobs=True, top_logprobs=3, **options)
    assert len(set(out.token_ids)) < 40  # Some penalised token was chosen.
    expected = torch.tensor(gpt2.logits(PROMPT + out.token_ids[:-1])[len(PROMPT) - 1 :]).log_softmax(-1)
    np.testing.assert_allclose(out.logprobs, expected[range(40), out.token_ids], atol=1e-4)
    values, ids = expected.topk(3)
    assert [list(step) for step in out.top_logprobs] == ids.tolist()
    np.testing.assert_allclose([list(step.values()) for step in out.top_logprobs], values, atol=1e-4)
