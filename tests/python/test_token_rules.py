"""The options that ban, bias or force tokens give transformers' tokens, and those that shardwise lacks are refused."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

from shardwise.errors import ArgumentError, InputError

PROMPT = [3, 14, 15, 92, 65, 3, 14]
STEPS = 24


def random_rules(rng, plain):
    """Made from what the model says without them, so that they take effect."""

    def words(count):
        starts = rng.integers(len(plain) - 4, size=count)
        return [plain[start : start + rng.integers(1, 5)] for start in starts]

    rules = {
        "suppress_tokens": [*words(1)[0], 500],
        "begin_suppress_tokens": plain[:2],
        "bad_words_ids": words(3),
        "sequence_bias": {(*word[:-1], int(rng.integers(4))): float(rng.normal(3, 2)) for word in words(8)},
        "no_repeat_ngram_size": int(rng.integers(1, 4)),
        "forced_bos_token_id": 9,
        "forced_eos_token_id": [77, 11],
        "repetition_penalty": 1.4,
    }
    return {name: value for name, value in rules.items() if rng.random() < 0.4}


def test_any_mix_of_rules_gives_transformers_tokens(load, reference):
    gpt2, rng = reference("gpt2"), np.random.default_rng(0)
    model, changed = load(gpt2, tp=2), 0
    plain = {length: gpt2.generate(PROMPT[:length], max_new_tokens=STEPS) for length in (1, 2, 7)}
    for trial in range(45):
        prompt = PROMPT[: (1, 2, 7)[trial % 3]]
        rules = random_rules(rng, plain[len(prompt)])
        wanted = gpt2.generate(prompt, max_new_tokens=STEPS, **rules)
        assert model.generate(prompt, max_new_tokens=STEPS, **rules).token_ids == wanted, rules
        changed += wanted != plain[len(prompt)]
    assert changed > 35


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_no_ngram_repeats_in_any_row_of_a_batch(load, reference, size):
    gpt2, prompts = reference("gpt2"), [PROMPT, [8] * 6, [1], [4, 5] * 40]
    options = {"max_new_tokens": 60, "no_repeat_ngram_size": size, "sequence_bias": [[[8], 5.0]]}
    outputs = load(gpt2).generate(prompts, **options)
    assert [out.token_ids for out in outputs] == [gpt2.generate(prompt, **options) for prompt in prompts]


def test_an_end_token_is_no_bad_word(load, reference):
    gpt2 = reference("gpt2")
    first = gpt2.generate(PROMPT, max_new_tokens=1)
    out = load(gpt2).generate(PROMPT, max_new_tokens=5, eos_token_id=first, bad_words_ids=[first])
    assert (out.token_ids, out.finish_reason) == (first, "stop")


def test_sampling_obeys_the_rules(load, reference):
    allowed = {5, 6, 7}
    options = {"suppress_tokens": list(set(range(131)) - allowed - {20, 21}), "bad_words_ids": [[20], [21], [5, 6]]}
    options |= {"forced_eos_token_id": [20, 21, 22], "do_sample": True, "temperature": 5.0, "top_k": 50, "top_p": 0.99}
    outputs = load(reference("gpt2")).generate(PROMPT, max_new_tokens=20, num_return_sequences=30, seed=0, **options)
    pairs = {pair for out in outputs for pair in zip(out.token_ids[:-2], out.token_ids[1:-1], strict=True)}
    assert pairs == {(a, b) for a in allowed for b in allowed} - {(5, 6)}
    assert {out.token_ids[-1] for out in outputs} == {20, 21}


@pytest.mark.parametrize("bias", [7.0, 1e9, math.inf])
def test_logprobs_come_before_the_rules(load, reference, bias):
    gpt2 = reference("gpt2")
    options = {"sequence_bias": {(14, 40): bias, (40, 41): bias}, "forced_eos_token_id": 2, "repetition_penalty": 1.2}
    out = load(gpt2).generate(PROMPT, max_new_tokens=6, logprobs=True, **options)
    assert (out.token_ids[:2], out.token_ids[-1]) == ([40, 41], 2)
    expected = torch.tensor(gpt2.logits(PROMPT + out.token_ids[:-1])[-6:]).log_softmax(-1)
    np.testing.assert_allclose(out.logprobs, expected[range(6), out.token_ids], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bad_words_ids": [5, 6]}, ArgumentError, r"bad_words_ids\[0\]=5"),
        ({"bad_words_ids": [[5], []]}, InputError, r"holds \[\]"),
        ({"bad_words_ids": [[131]]}, InputError, "0 to 130"),
        ({"sequence_bias": [[5, 6, 1.0]]}, ArgumentError, "pairs of ids and a bias"),
        ({"sequence_bias": [[[5], math.nan]]}, InputError, "NaN"),
        ({"forced_eos_token_id": -1}, InputError, "forced_eos_token_id=-1"),
        ({"no_repeat_ngram_size": -2}, InputError, "no_repeat_ngram_size=-2"),
        ({"no_repeat_ngram_size": 1, "max_new_tokens": 200}, InputError, "every token is banned after 133 tokens"),
        ({"guidance_scale": 0.0}, ArgumentError, "guidance_scale=0.0"),
        ({"num_beams": 3}, ArgumentError, "num_beams=3.*num_beams=1"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_rules_are_refused_by_name(load, reference, options, error, message):
    model = load(reference("gpt2"))
    with pytest.raises(error, match=message):
        model.generate(PROMPT, **{"max_new_tokens": 3, **options})
    assert len(model.generate(PROMPT, max_new_tokens=3).token_ids) == 3


def with_settings(source, folder, **settings):
    shutil.copytree(source.folder, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_the_models_own_rules_apply_until_they_are_switched_off(load, reference, tmp_path):
    gpt2 = reference("gpt2")
    plain = gpt2.generate(PROMPT, max_new_tokens=STEPS)
    rules = {"suppress_tokens": plain[:1], "no_repeat_ngram_size": 2, "sequence_bias": [[[1, 2], -math.inf]]}
    model = load(with_settings(gpt2, tmp_path, max_new_tokens=STEPS, **rules))
    assert model.generate(PROMPT).token_ids == gpt2.generate(PROMPT, max_new_tokens=STEPS, **rules) != plain
    assert model.generate(PROMPT, **dict.fromkeys(rules)).token_ids == plain


def test_a_setting_that_is_lacking_is_an_error_until_it_is_switched_off(load, reference, tmp_path):
    gpt2 = reference("gpt2")
    settings = {"num_beams": 4, "typical_p": 0.5, "length_penalty": 2.0, "chat_format": "chatml", "max_new_tokens": 5}
    model = load(with_settings(gpt2, tmp_path, **settings))
    with pytest.raises(InputError, match=r"num_beams=4.*num_beams=1.*the model's generation settings"):
        model.generate(PROMPT)
    for off in (1, None):
        assert model.generate(PROMPT, num_beams=off).token_ids == gpt2.generate(PROMPT, max_new_tokens=5)
    with pytest.raises(InputError, match=r"typical_p=0\.5"):
        model.generate(PROMPT, num_beams=1, do_sample=True)


def test_the_settings_that_transformers_writes_by_default_are_accepted(load, reference, tmp_path):
    gpt2, config = reference("gpt2"), transformers.GenerationConfig
    model = load(with_settings(gpt2, tmp_path, **config().to_dict() | config._get_default_generation_params()))
    assert model.generate(PROMPT).token_ids == gpt2.generate(PROMPT, max_length=20)
    assert len(model.generate(PROMPT, do_sample=True).token_ids) == 20 - len(PROMPT)
