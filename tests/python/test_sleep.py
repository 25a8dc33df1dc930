"""A sleeping model holds next to nothing on its device, and wakes with the same bits."""

import contextlib
import re
import resource
from pathlib import Path

import pytest
import torch

import shardwise
from publishers import wide_model
from reference import Reference
from shardwise.errors import OutOfMemoryError, StateError
from test_weight_updates import PROMPT, SPLITS, bits, file_tensors, on


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its 100 MB of weights stand out from whatever else a process allocates."""
    model = wide_model("llama", hidden_size=1024, intermediate_size=7168, num_hidden_layers=1)
    return Reference.saved(model, tmp_path_factory.mktemp("large"))


@pytest.mark.parametrize("quantize", [None, "int4", "fp8"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("case", ["llama-256", "gpt2", "qwen3_5_moe", "gemma4"])
@pytest.mark.covering
def test_waking_restores_the_bits(load, reference, device, case, split, quantize):
    model = load(reference(case), quantize=quantize, prefix_cache=True, **SPLITS[split])
    model.wake()
    fresh, text = bits(model), model.generate(PROMPT, max_new_tokens=5, logprobs=True)
    awake = model.memory()
    for _ in range(2):
        model.sleep()
        model.sleep()
        for before, now in zip(awake, model.memory(), strict=True):
            assert (now.weights, now.kv_cache) == (before.weights if device == "cpu" else 0, 0)
            assert now.workspace < before.workspace
        model.wake()
        assert [each.weights for each in model.memory()] == [each.weights for each in awake]
        assert bits(model) == fresh
        assert model.generate(PROMPT, max_new_tokens=5, logprobs=True) == text


def test_running_requests_finish_and_new_ones_are_refused(load, reference, tmp_path):
    model = load(reference("llama"), tp=2)
    tokens = model.generate(PROMPT, max_new_tokens=100).token_ids
    earlier = model.stream(PROMPT, max_new_tokens=100)
    model.sleep()
    assert [token for part in earlier for token in part.token_ids] == tokens
    uses = [model.generate, model.logits, lambda ids: list(model.stream(ids)), lambda ids: model.score(ids, [1])]
    for use in (*uses, lambda _: model.save(tmp_path)):
        with pytest.raises(StateError, match=r"asleep; call wake\(\)"):
            use(PROMPT)
    model.close()
    with pytest.raises(StateError, match="closed"):
        model.wake()


@pytest.mark.parametrize("slept_before", [False, True])
def test_dropped_weights_must_all_come_back(load, reference, device, slept_before):
    model, tensors = load(reference("llama"), tp=2), file_tensors(reference("llama"), device)
    fresh = bits(model)
    if slept_before:
        model.sleep()
    model.sleep(keep_weights=False)
    assert [(each.weights, each.kv_cache) for each in model.memory()] == [(0, 0)] * 2
    model.wake()
    with pytest.raises(StateError, match=r"lacks final_norm\.weight and 20 more tensors, since sleep"):
        model.generate(PROMPT)
    last = tensors.pop("model.layers.1.mlp.up_proj.weight")
    model.update_weights(tensors)
    model.sleep()
    model.wake()
    with pytest.raises(StateError, match=r"lacks layers\.1\.up\.weight, since"):
        model.generate(PROMPT)
    model.update_weights({"model.layers.1.mlp.up_proj.weight": last})
    assert bits(model) == fresh


def test_an_update_wakes_the_model_and_a_refused_one_does_not(load, reference, device):
    asleep, awake = load(reference("llama"), tp=2), load(reference("llama"), tp=2)
    tensors = file_tensors(reference("llama"), device)
    some = {name: -tensor for name, tensor in tensors.items() if name.endswith(("k_proj.weight", "o_proj.weight"))}
    asleep.sleep()
    with pytest.raises(shardwise.Error, match="no tensor"):
        asleep.update_weights(some | {"other": torch.ones(1)})
    with pytest.raises(StateError, match="asleep"):
        bits(asleep)
    asleep.update_weights(some)
    awake.update_weights(some)
    assert bits(asleep) == bits(awake)


def address_space():
    return 1024 * int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def leaving_only(room, device):
    if device == "cpu":
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (address_space() + room, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        return
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info(device)[0] - room, dtype=torch.uint8, device=device)
    try:
        yield
    finally:
        del taken
        torch.cuda.empty_cache()


@pytest.mark.whole_gpu
def test_a_wake_without_room_leaves_the_model_asleep_and_whole(load, large, device):
    """One rank of the two finds room. The CPU's weights leave their place only if they are dropped."""
    model = load(large, tp=2, device=device)
    fresh, share = bits(model), model.memory()[0].weights
    model.sleep(keep_weights=device != "cpu")
    with leaving_only(share * 3 // 2, device), pytest.raises(OutOfMemoryError, match="allocate"):
        model.wake()
    assert [each.weights for each in model.memory()] == [0, 0]
    with pytest.raises(StateError):
        bits(model)
    model.update_weights(large.model) if device == "cpu" else model.wake()
    assert bits(model) == fresh


@pytest.mark.whole_gpu
@pytest.mark.parametrize("keep_weights", [True, False])
def test_the_driver_gets_the_memory_back(gpu, large, keep_weights):
    source = on(gpu, large.model)
    with shardwise.load(large.folder, device=gpu) as model:
        fresh, (held,), free = bits(model), model.memory(), torch.cuda.mem_get_info(gpu)[0]
        model.sleep(keep_weights=keep_weights)
        assert torch.cuda.mem_get_info(gpu)[0] - free >= held.weights
        model.wake() if keep_weights else model.update_weights(source)
        assert bits(model) == fresh
