"""Tables that tokens index: Qwen4's n-grams, and DeepSeek-V4's fixed choices of experts."""

import pytest

from reference import TOLERANCE, assert_matches, decode_error
from shardwise import _core, devices
from shardwise.checkpoints.folder import ModelFolder
from shardwise.errors import CheckpointError, OutOfMemoryError
from test_plan import plan
from test_stored_forms import stored_as

EMBEDDING = "model.layers.0.ple.ple_embedding."
SEPARATOR = 5
HUGE_TABLE = {"ngram_vocab_size_base": 2**27, "ple_embed_dim": 2**14}


def test_an_ngram_does_not_reach_past_the_end_of_a_text(load, reference):
    source = reference("qwen4_moe")
    prompts = [[3, 4, SEPARATOR, 7, 6, 8], [SEPARATOR] * 3, [3, SEPARATOR, 4, SEPARATOR]]
    assert decode_error(load(source, tp=3), source, prompts, 4) < TOLERANCE


def test_a_gpu_leaves_the_table_in_host_memory(load, device, reference):
    source = reference("qwen4_moe")
    on_gpu = plan(source.folder, "--memory", "8GB", "--dtype", "float32", "--tp", 2)
    rows = len(source.model.state_dict()[EMBEDDING + "ngram_embedding.weight"])
    assert on_gpu["host_tables"] == rows * 16 * 4
    model = load(source, tp=2)
    if device != "cpu":
        assert [use.weights for use in model.memory()] == [rank["weights"] for rank in on_gpu["ranks"]]
    assert plan(source.folder, "--device", "cpu")["host_tables"] == 0


def test_a_table_that_the_host_has_no_room_for_is_refused_before_it_is_read(gpu, reference, tmp_path):
    stored_as(reference("qwen4_moe"), tmp_path, **HUGE_TABLE)
    assert "the n-gram tables need" in plan(tmp_path, "--device", gpu)["verdict"]
    spec = ModelFolder(tmp_path).describe(_core.WeightFormat.dense)[1]
    with pytest.raises(OutOfMemoryError, match="the n-gram tables need"):
        _core.require_fit(spec, devices.engine_options(device=gpu))


def test_the_host_has_room_for_some_tables_only(reference, tmp_path):
    source, flags = reference("qwen4_moe"), ("--memory", "80GB", "--offload")
    assert plan(source.folder, *flags)["verdict"] == "It fits 80.0 GB a rank."
    stored_as(source, tmp_path, **HUGE_TABLE)
    assert "the n-gram tables need 8.8 TB of host memory" in plan(tmp_path, *flags)["verdict"]


@pytest.mark.parametrize("keep_weights", [True, False])
def test_the_table_outlasts_sleep(load, reference, keep_weights):
    source = reference("qwen4_moe")
    model = load(source, tp=2)
    model.sleep(keep_weights=keep_weights)
    model.wake() if keep_weights else model.update_weights(source.model)
    assert_matches(model, source, length=20, steps=2)


@pytest.mark.parametrize("name", ["layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"])
def test_hashes_that_the_config_does_not_give_are_refused(load, reference, tmp_path, name):
    def change(tensors):
        return tensors | {EMBEDDING + name: tensors[EMBEDDING + name] + 2}

    with pytest.raises(CheckpointError, match=f"{name}.* is not what the config's seed"):
        load(stored_as(reference("qwen4_moe"), tmp_path, change))


def test_a_table_that_lacks_a_part_is_refused(load, reference, tmp_path):
    def change(tensors):
        return {name: tensor for name, tensor in tensors.items() if ".shard_2." not in name}

    with pytest.raises(CheckpointError, match="ngram_embedding"):
        load(stored_as(reference("qwen4_moe"), tmp_path, change))


@pytest.mark.parametrize("expert", [-1, 7])
def test_a_token_whose_expert_does_not_exist_is_refused(load, reference, tmp_path, expert):
    def change(tensors):
        next(tensor for name, tensor in tensors.items() if name.endswith("tid2eid"))[5, 1] = expert
        return tensors

    with pytest.raises(CheckpointError, match=f"names expert {expert}, and the layer has 7"):
        load(stored_as(reference("deepseek_v4"), tmp_path, change))
