"""Bad input gets an error that names the value, and a loaded model stays usable."""

import resource
from pathlib import Path

import pytest
import torch

import shardwise
from conftest import NO_GPU
from reference import assert_matches
from shardwise import devices, errors
from shardwise.bench.engines.own import load_random
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe

SPARE_BYTES = 2**26  # Less than the logits of 256 rows of a vocabulary of 100,000.

BAD_REQUESTS = [
    ([1, 131], {}, ValueError, "id 131 is outside the vocabulary.*0 to 130"),
    ([-1], {}, ValueError, "id -1 is outside"),
    ([2**40], {}, ValueError, "1099511627776 is out of range"),
    ([[1], [1, 131]], {}, ValueError, "id 131"),
    ([], {}, ValueError, "prompt is empty"),
    ([[1], []], {}, ValueError, "prompt is empty"),
    ([1] * 257, {}, ValueError, "257 tokens.*holds 256"),
    ([1] * 256, {}, ValueError, "no room for a new one"),
    ([1.5], {}, TypeError, r"prompt\[0\]=1.5"),
    (7, {}, TypeError, "prompt=7"),
    (b"hi", {}, TypeError, "is a bytes"),
    (None, {}, TypeError, "prompt or messages"),
    ("text", {}, ValueError, "needs a tokenizer"),
    ([1], {"stop_strings": "x"}, ValueError, "needs a tokenizer"),
    ([1], {"max_new_token": 3}, TypeError, "did you mean max_new_tokens"),
    ([1], {"num_beams": 3}, TypeError, "num_beams=3 is not a generation option"),
    ([1] * 250, {"min_new_tokens": 7}, ValueError, "room for 6 more"),
    ([1], {"max_new_tokens": 0}, ValueError, "max_new_tokens=0"),
    ([1], {"max_new_tokens": "3"}, TypeError, "max_new_tokens='3'"),
    ([1, 2], {"max_length": 2}, ValueError, "max_length=2"),
    ([1], {"min_new_tokens": -1}, ValueError, "min_new_tokens=-1"),
    ([1], {"eos_token_id": 131}, ValueError, "end token id 131"),
    ([1], {"eos_token_id": range(131), "min_new_tokens": 2}, ValueError, "every token is an end token"),
    ([1], {"do_sample": "no"}, TypeError, "do_sample='no'"),
    ([1], {"do_sample": True, "temperature": 0}, ValueError, "do_sample=False"),
    ([1], {"do_sample": True, "temperature": float("nan")}, ValueError, "temperature=nan"),
    ([1], {"do_sample": True, "top_p": 1.5}, ValueError, "top_p=1.5"),
    ([1], {"do_sample": True, "top_k": -1}, ValueError, "top_k=-1"),
    ([1], {"do_sample": True, "min_p": 2}, ValueError, "min_p=2"),
    ([1], {"repetition_penalty": 0}, ValueError, "repetition_penalty=0"),
    ([1], {"top_logprobs": 132}, ValueError, "top_logprobs=132"),
    ([1], {"num_return_sequences": 0}, ValueError, "num_return_sequences=0"),
]


def test_bad_requests(load, reference):
    model = load(reference("gpt2"), tp=2)
    for prompt, options, builtin, message in BAD_REQUESTS:
        with pytest.raises(builtin, match=message) as raised:
            model.generate(prompt, **options)
        assert isinstance(raised.value, shardwise.Error)
    with pytest.raises(errors.InputError, match="prompt is empty"):
        model.logits([])
    with pytest.raises(errors.InputError, match="position 3 is outside"):
        model.logits([1, 2, 3], positions=[3])
    with pytest.raises(errors.InputError, match="use generate"):
        model.stream([[1], [2]])
    assert_matches(model, reference("gpt2"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 5}, "tp=5 is more than the model's 4 attention heads; use tp=4 or fewer"),
        ({"tp": 0}, "tp=0"),
        ({"tp": "2"}, "tp='2'"),
        ({"tp": 3, "device": ["cpu", "cpu"]}, "2 devices for tp=3"),
        ({"device": "tpu"}, 'device "tpu" is unknown'),
        ({"device": "cuda:x"}, 'device "cuda:x" is unknown'),
        ({"device": ["cpu", "cuda:0"]}, "mixes"),
        ({"dtype": "int8"}, "dtype='int8'"),
        ({"dtype": torch.float64}, "dtype=torch.float64"),
        ({"threads": 0}, "threads=0"),
        ({"threads": 10**6}, "threads=1000000"),
        ({"timeout": 0}, "timeout=0"),
        ({"kv_cache_bytes": 100}, "kv_cache_bytes=100 is less than one page.*65536 bytes"),
        ({"kv_cache_bytes": "plenty"}, "kv_cache_bytes='plenty' is no size"),
        ({"revision": "main"}, "is a folder"),
        ({"subfolder": "../other"}, "leads out of the model's folder"),
        ({"subfolder": "absent"}, "absent has no config.json"),
    ],
    ids=str,
)
def test_bad_load_options(reference, options, message):
    with pytest.raises(shardwise.Error, match=message):
        shardwise.load(reference("gpt2").folder, **{"device": "cpu", **options})


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("torch_dtype", "use dtype"),
        ("tensor_parallel_size", "use tp"),
        ("pipeline_parallel_size", "use pp"),
        ("use_auth_token", "use token"),
        ("quantise", "use quantize"),
        ("trust_remote_code", "leave it out. The options are tp, pp, device, "),
    ],
)
def test_an_unknown_keyword_of_load_is_answered_with_ours(keyword, advice):
    with pytest.raises(errors.ArgumentError, match=f"^{keyword} is not an option of load; {advice}"):
        shardwise.load("any", **{keyword: 2})


@pytest.mark.parametrize("token", [b"hf_secret", "hf_secret\nmore", "hf_secret\N{EN DASH}"])
def test_a_bad_token_is_not_shown(tmp_path, token):
    with pytest.raises(shardwise.Error, match=r"^token is") as raised:
        shardwise.load(tmp_path, token=token, device="cpu")
    assert "secret" not in str(raised.value)


def test_a_gpu_that_is_not_there(reference):
    with pytest.raises(shardwise.Error, match='device="cpu"' if NO_GPU else "there is no cuda:99"):
        shardwise.load(reference("gpt2").folder, device="cuda:99")


def test_weights_that_cannot_fit_fail_at_once(device):
    _, spec = describe(make_config("llama", {"hidden_size": 16384, "head_dim": 128, "num_hidden_layers": 2000}))
    with pytest.raises(errors.OutOfMemoryError, match=rf"weights need \d+\.\d TB on {device}, which has .* free"):
        load_random(spec, devices.engine_options(device=device, tp=2), "float32")


def survives_scarce_memory(model, reference, release):
    """Steps shrink until their workspace fits. What cannot shrink fails alone."""
    try:
        outputs = model.generate([[1, 2]] * 256, max_new_tokens=2, top_logprobs=1)
        with pytest.raises(errors.OutOfMemoryError, match="KV cache cannot hold a sequence of 200000 tokens"):
            model.generate([1] * 200_000, max_new_tokens=1)
    finally:
        release()
    assert [out.token_ids for out in outputs] == [reference.generate([1, 2], max_new_tokens=2)] * 256
    assert_matches(model, reference)


def test_running_out_of_host_memory_leaves_the_model_usable(reference):
    source = reference("bloom-vocabulary")
    with shardwise.load(source.folder, device="cpu", tp=2) as model:
        model.generate([1], max_new_tokens=2)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES, limits[1]))
        survives_scarce_memory(model, source, lambda: resource.setrlimit(resource.RLIMIT_AS, limits))
        with pytest.raises(errors.OutOfMemoryError, match=r"logits of 4000000 positions take 1\.6 TB"):
            model.logits([1] * 4_000_000)
        assert_matches(model, source)


@pytest.mark.whole_gpu
def test_running_out_of_gpu_memory_leaves_the_model_usable(gpu, reference):
    source = reference("bloom-vocabulary")
    with shardwise.load(source.folder, device=gpu, tp=2) as model:
        assert_matches(model, source)
        ballast = [torch.empty(torch.cuda.mem_get_info()[0] - SPARE_BYTES, dtype=torch.uint8, device=gpu)]
        survives_scarce_memory(model, source, lambda: (ballast.clear(), torch.cuda.empty_cache()))
