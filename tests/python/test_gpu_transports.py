"""Both ways in which GPU ranks exchange data."""

import pytest

import shardwise
from reference import assert_matches
from shardwise.errors import ConfigError


@pytest.mark.parametrize("tp", [2, 3, 4])
@pytest.mark.parametrize("case", ["gptj", "llama-256", "gpt2-head_64"])
@pytest.mark.parametrize(("forced", "medium"), [("", "peer memory"), ("host", "pinned host memory")])
def test_transport_matches(gpu, monkeypatch, reference, case, forced, medium, tp):
    monkeypatch.setenv("SHARDWISE_GPU_TRANSPORT", forced)
    with shardwise.load(reference(case).folder, device=gpu, tp=tp, timeout=60) as model:
        assert medium in repr(model)
        assert_matches(model, reference(case), steps=40)


def test_an_unknown_transport_is_refused(gpu, monkeypatch, reference):
    monkeypatch.setenv("SHARDWISE_GPU_TRANSPORT", "pigeon")
    with pytest.raises(ConfigError, match="pigeon"):
        shardwise.load(reference("gptj").folder, device=[gpu, gpu])
