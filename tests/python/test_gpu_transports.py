"""The ways in which GPU ranks exchange data."""

import hashlib

import numpy as np
import pytest

import shardwise
from processes import SCRIPTS, reports, run_ranks
from reference import assert_matches, decode
from shardwise.errors import ConfigError


@pytest.mark.parametrize("tp", [2, 3, 4])
@pytest.mark.parametrize("case", ["gptj", "llama-256", "gpt2-head_64"])
@pytest.mark.parametrize(("forced", "medium"), [("", "peer memory"), ("host", "pinned host memory")])
def test_transport_matches(gpu, monkeypatch, reference, case, forced, medium, tp):
    monkeypatch.setenv("SHARDWISE_GPU_TRANSPORT", forced)
    with shardwise.load(reference(case).folder, device=gpu, tp=tp, timeout=60) as model:
        assert medium in repr(model)
        assert_matches(model, reference(case), steps=40)


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (3, 1), (8, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("forced", ["", "host"])
def test_wide_rows_have_the_bits_of_one_rank(gpu, monkeypatch, reference, forced, tp, pp):
    """The prompts and the larger batches are two-shot, outside graphs and inside."""

    def outcome(**split):
        options = {"device": gpu, "dtype": "float16", "reproducible": True, "timeout": 60}
        with shardwise.load(reference("llama-4096").folder, **options, **split) as model:
            return [
                logits
                for rows in (150, 70, 9)
                for _, logits in decode(model, [[1 + i % 99, 5 + i // 99] for i in range(rows)], 5)
            ]

    monkeypatch.setenv("SHARDWISE_GPU_TRANSPORT", forced)
    assert np.array_equal(outcome(tp=tp, pp=pp), outcome())


@pytest.mark.parametrize(("ranks", "pp"), [(2, 1), (2, 2), (4, 2)])
def test_nccl_can_be_chosen_on_one_host(gpu, reference, ranks, pp):
    folder, script = reference("llama-4096").folder, SCRIPTS / "nccl_on_one_host.py"
    found = reports(run_ranks(gpu, ranks, script, folder, gpu, pp, SHARDWISE_GPU_TRANSPORT="nccl")[0])
    with shardwise.load(folder, device=gpu, dtype="float16", reproducible=True) as alone:
        decoded = decode(alone, [[*range(1, 90)], [5]], 6)
        sampled = alone.generate([[7], [8, 9]], do_sample=True, top_k=20, seed=1, max_new_tokens=8)
    assert len(found) == ranks
    for rank in found:
        assert "NCCL" in rank["summary"]
        assert "across hosts" not in rank["summary"]
        assert rank["logits"] == [hashlib.sha256(logits).hexdigest() for _, logits in decoded]
        assert rank["tokens"] == [completion.token_ids for completion in sampled]


def test_nccl_is_refused_for_threads(gpu, monkeypatch, reference):
    monkeypatch.setenv("SHARDWISE_GPU_TRANSPORT", "nccl")
    with pytest.raises(ConfigError, match="a process for each rank; start them with shardwise launch"):
        shardwise.load(reference("gptj").folder, device=[gpu, gpu])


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
