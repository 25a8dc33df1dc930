"""When generation stops, where its defaults come from, and how it is interrupted."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import shardwise
from reference import assert_matches
from shardwise.errors import StateError

PROMPT = [3, 14, 15, 92, 65]
ENDLESS = 2_000_000  # BLOOM has no context limit, so only a cancellation ends this in time.


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 12},
        {"max_new_tokens": 40, "eos_token_id": list(range(0, 131, 4))},
        {"max_new_tokens": 60, "eos_token_id": list(range(0, 131, 2)), "min_new_tokens": 17},
        {"max_new_tokens": 60, "eos_token_id": list(range(0, 131, 2)), "min_length": 17},
    ],
    ids=["max_length", "end_tokens", "min_new_tokens", "min_length"],
)
def test_stops_where_transformers_does(load, reference, options):
    llama = reference("llama")
    out = load(llama, tp=2).generate(PROMPT, **options)
    assert out.token_ids == llama.generate(PROMPT, **options)
    assert out.finish_reason == ("stop" if "eos_token_id" in options else "length")
    assert (out.text, out.logprobs, out.top_logprobs) == (None, None, None)


def test_stream_gives_what_generate_gives(load, reference):
    model = load(reference("llama"), tp=2)
    options = {"max_new_tokens": 50, "do_sample": True, "seed": 3, "logprobs": True}
    whole, chunks = model.generate(PROMPT, **options), list(model.stream(PROMPT, **options))
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    assert [value for chunk in chunks for value in chunk.logprobs] == whole.logprobs
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_arrays_and_tensors_are_prompts(load, reference):
    model = load(reference("llama"))
    expected = model.generate(PROMPT, max_new_tokens=4)
    for prompt in (np.array(PROMPT), torch.tensor(PROMPT), tuple(np.array(PROMPT))):
        assert model.generate(prompt, max_new_tokens=np.int64(4)) == expected
    assert model.generate(torch.tensor([PROMPT, PROMPT]), max_new_tokens=4) == [expected, expected]


def test_defaults_come_from_the_generation_config(load, reference, tmp_path):
    llama = reference("llama")
    shutil.copytree(llama.folder, tmp_path, dirs_exist_ok=True)
    settings = {"max_new_tokens": 9, "repetition_penalty": 2.0, "typical_p": 1.0, "eos_token_id": 999}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    model = load(tmp_path)
    assert model.generate(PROMPT).token_ids == llama.generate(PROMPT, max_new_tokens=9, repetition_penalty=2.0)
    assert model.generate(PROMPT, max_length=30, repetition_penalty=None).token_ids == llama.generate(
        PROMPT, max_length=30
    )


def test_defaults_in_an_older_config_count_and_take_the_blame(load, reference, tmp_path):
    llama = reference("llama")
    shutil.copytree(llama.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"repetition_penalty": 5.0, "max_length": 40, "top_k": -1})
    )
    model = load(tmp_path)
    assert model.generate(PROMPT).token_ids == llama.generate(PROMPT, max_length=40, repetition_penalty=5.0)
    with pytest.raises(ValueError, match=r"top_k=-1.*the model's generation settings"):
        model.generate(PROMPT, do_sample=True)


def test_a_stream_keeps_its_model_alive(reference, device):
    stream = shardwise.load(reference("llama").folder, device=device).stream(PROMPT, max_new_tokens=200)
    assert sum(len(chunk.token_ids) for chunk in stream) == 200


def test_exit_is_clean_while_a_daemon_thread_generates(reference, device):
    script = (
        "import shardwise, sys, threading, time\n"
        "model = shardwise.load(sys.argv[1], device=sys.argv[2], tp=2)\n"
        "threading.Thread(target=model.generate, args=([1],), daemon=True).start()\n"
        "time.sleep(0.1)"
    )
    result = subprocess.run([sys.executable, "-c", script, reference("bloom").folder, device], check=False)
    assert result.returncode == 0


def test_a_filter_without_sampling_warns(load, reference):
    with pytest.warns(UserWarning, match="top_p has no effect without do_sample"):
        load(reference("llama")).generate(PROMPT, max_new_tokens=1, top_p=0.5)


def assert_nothing_is_running(model, reference):
    assert_matches(model, reference)
    before = model.memory()
    for _ in range(20):
        model.generate(PROMPT, max_new_tokens=3 * before[0].kv_cache // 2**20 + 100)
    assert model.memory()[0].kv_cache == before[0].kv_cache  # A request that ran on would have grown it.


@pytest.mark.parametrize("started", [True, False])
def test_closing_a_stream_cancels(load, reference, started):
    model = load(reference("bloom"), tp=2)
    stream = model.stream(PROMPT, max_new_tokens=ENDLESS)
    if started:
        next(stream)
    stream.close()
    assert_nothing_is_running(model, reference("bloom"))


def test_ctrl_c_stops_generation_and_leaves_the_model_usable(load, reference):
    model = load(reference("bloom"), tp=2)
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))  # It can run only if the GIL is released.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            model.generate(PROMPT, max_new_tokens=ENDLESS)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_nothing_is_running(model, reference("bloom"))


def test_closing_the_model_ends_its_requests(load, reference):
    model = load(reference("bloom"), tp=2)
    stream = model.stream(PROMPT, max_new_tokens=ENDLESS)
    next(stream)
    model.close()
    for use in (
        lambda: list(stream),
        lambda: model.generate(PROMPT),
        lambda: model.logits(PROMPT),
        model.memory,
    ):
        with pytest.raises(StateError, match="closed"):
            use()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_instead_of_hanging(reference):
    def child():
        for use in (lambda: model.generate(PROMPT), lambda: next(stream)):
            with pytest.raises(StateError, match="fork"):
                use()
        model.close()

    with shardwise.load(reference("llama").folder, device="cpu", tp=2) as model:
        stream = model.stream(PROMPT)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
