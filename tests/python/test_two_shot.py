"""Steps large enough for a two-shot all-reduce, in which each rank holds only some rows of the residual."""

import numpy as np
import pytest
import torch

from reference import TOLERANCE, error
from shardwise import _core
from test_pipeline import run_pass

TOKENS = 251  # Of 256 values each: 251 KiB of residual, in rows that no rank count divides.

# Everything that reads or writes the residual between two all-reduces.
CASES = ["bloom-256_residual_after_norm", "falcon-256_two_norms", "gemma2-256", "opt-256_post_norm", "mixtral-256"]


def states_of(model, prompt):
    return run_pass(model._engine, prompt, hidden_states=_core.HiddenStates.ALL).hidden


@pytest.mark.parametrize("case", CASES)
def test_hidden_states_match_and_have_the_bits_of_one_rank(load, reference, monkeypatch, case):
    monkeypatch.setenv("SHARDWISE_GPU_TRANSPORT", "host")  # Between peers, such a step is still one-shot.
    source = reference(case)
    prompt = source.prompt(TOKENS)
    with torch.no_grad():
        expected = torch.cat(source.model(torch.tensor([prompt]), output_hidden_states=True).hidden_states)
    assert error(states_of(load(source, tp=4), prompt).reshape(expected.shape), expected) < TOLERANCE

    alone = load(source, reproducible=True)
    for tp, pp in [(3, 1), (2, 2)]:
        model = load(source, tp=tp, pp=pp, reproducible=True)
        assert np.array_equal(states_of(model, prompt), states_of(alone, prompt)), (tp, pp)
        assert np.array_equal(model.logits(prompt), alone.logits(prompt)), (tp, pp)
