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


@pytest.mark.parametrize("tp", [6, 8])
def test_many_ranks_with_large_batches_fit_one_gpu(gpu, reference, tp):
    """Their waiting blocks would fill the card if each rank used as many as two ranks may."""
    with shardwise.load(reference("llama-4096").folder, device=gpu, tp=tp, dtype="float16", timeout=20) as model:
        outputs = model.generate([[5]] * 32, max_new_tokens=20)
        assert outputs == [model.generate([5], max_new_tokens=20)] * 32


def test_other_work_on_the_gpu_does_not_stall_the_ranks(gpu, reference):
    """Freeing memory waits for the whole device, perhaps while one rank's step is waiting for another's."""
    with shardwise.load(reference("bloom").folder, device=gpu, tp=2, timeout=10) as model:
        stream, tokens = model.stream([5]), []
        for _ in range(10):
            with shardwise.load(reference("llama").folder, device=gpu) as other:
                other.generate([1] * 40, max_new_tokens=3)
            tokens += next(stream).token_ids
        stream.close()
        assert tokens == model.generate([5], max_new_tokens=len(tokens)).token_ids
        assert_matches(model, reference("bloom"))
