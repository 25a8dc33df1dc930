"""Folders that hold weights twice."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from reference import Reference, assert_matches, build_model, values_of
from shardwise import _core
from shardwise.checkpoints import comparison
from shardwise.checkpoints.folder import ModelFolder
from shardwise.errors import CheckpointError
from shardwise.loading import shard

DAY = 86400


def write_single(state, folder):
    save_file(state, folder / "model.safetensors")
    return "model.safetensors"


def write_index(state, folder):
    save_file(state, folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": "part.safetensors"}}))
    return "model.safetensors.index.json"


def write_pickle(state, folder):
    torch.save(state, folder / "pytorch_model.bin")
    return "pytorch_model.bin"


def write_description(state, folder):
    torch.save(state, folder / "whole.pt")
    (folder / "ds_inference_config.json").write_text(json.dumps({"type": "ds_model", "checkpoints": ["whole.pt"]}))
    return "ds_inference_config.json"


def shift(path, seconds):
    os.utime(path, (path.stat().st_atime, path.stat().st_mtime + seconds))


@pytest.fixture
def state(reference):
    return load_file(reference("llama").folder / "model.safetensors")


@pytest.fixture
def folder(reference, tmp_path):
    return shutil.copytree(reference("llama").folder, tmp_path / "model")


@pytest.mark.parametrize("write", [write_index, write_pickle, write_description])
def test_a_second_set_must_agree_or_be_clearly_older(reference, folder, state, write):
    write({name: value.bfloat16() for name, value in state.items()}, folder)
    assert values_of(folder) == values_of(reference("llama").folder)
    state["model.layers.1.mlp.up_proj.weight"] *= 1.0001
    name = write(state, folder)
    for seconds in (0, DAY):
        shift(folder / name, seconds)
        with pytest.raises(CheckpointError, match=rf"model\.safetensors and {name}, and they differ in layers\.1\.up"):
            values_of(folder)
    shift(folder / name, -2 * DAY)
    assert values_of(folder) == values_of(reference("llama").folder)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_pre_sharded_folder_is_compared_with_weights_saved_into_it(reference, tmp_path, state, quantize):
    shard(ModelFolder(reference("llama").folder), tmp_path, 2, "float16", quantize)
    alone = values_of(tmp_path)
    write_single(state, tmp_path)
    assert values_of(tmp_path) == alone
    write_single(state | {"model.layers.0.self_attn.o_proj.weight": torch.ones(32, 32)}, tmp_path)
    with pytest.raises(CheckpointError, match=r"shardwise\.json and model\.safetensors"):
        values_of(tmp_path)


def test_a_second_set_of_another_shape_is_refused(reference, folder):
    write_pickle(reference("gpt2").model.state_dict(), folder)
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin cannot be read as this model"):
        values_of(folder)


def test_what_is_left_of_a_set_is_none(load, reference, folder, state):
    write_index(state, folder)
    (folder / "part.safetensors").unlink()
    (folder / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_matches(load(folder), reference("llama"))


def test_a_clone_with_two_formats_is_sampled_and_a_later_save_is_read_whole(tmp_path, monkeypatch):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    Reference.saved(build_model("bloom-vocabulary"), tmp_path)
    state, opened = load_file(tmp_path / "model.safetensors"), ModelFolder(tmp_path)
    state["transformer.word_embeddings.weight"][1234, 5] += 1
    write_pickle(state, tmp_path)
    shift(tmp_path / "pytorch_model.bin", -60)
    family, spec = opened.describe(_core.WeightFormat.dense)
    monkeypatch.setitem(sys.modules, "torch", None)
    before = bytes_read()
    opened.tensors(family, spec)
    assert bytes_read() - before < 0.15 * (tmp_path / "pytorch_model.bin").stat().st_size
    shift(tmp_path / "pytorch_model.bin", DAY)
    with pytest.raises(CheckpointError, match="they differ in"):
        opened.tensors(family, spec)


def test_one_row_of_a_table_tells_a_slightly_newer_set(folder, state, monkeypatch):
    monkeypatch.setattr(comparison, "_SAMPLE_VALUES", 64)
    state["model.embed_tokens.weight"][50] += 1
    write_pickle(state, folder)
    shift(folder / "model.safetensors", -5)
    with pytest.raises(CheckpointError, match=r"they differ in tokens\.weight"):
        values_of(folder)
