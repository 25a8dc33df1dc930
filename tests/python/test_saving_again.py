"""Saving over a pre-sharded folder loses nothing that its user wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest
import transformers

from reference import assert_matches, save_word_tokenizer, values_of
from shardwise import _core
from shardwise.checkpoints.folder import ModelFolder
from shardwise.errors import SaveError
from shardwise.loading import choose_dtype, shard

TEMPLATE = "additional_chat_templates/tools.jinja"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_other(reference, folder):
    shard(ModelFolder(reference("gpt2").folder), folder, 1, None)


@pytest.fixture
def saved(reference, tmp_path):
    source = shutil.copytree(reference("llama").folder, tmp_path / "source")
    save_word_tokenizer(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = {"default": "w3", "tools": "w4"}
    tokenizer.save_pretrained(source)
    shard(ModelFolder(source), tmp_path / "saved", 2, None)
    return tmp_path / "saved"


@pytest.fixture
def unchecked(tmp_path):
    """A folder whose manifest has no checksums of companions, with the times that its save left."""
    folder = shutil.copytree(Path(__file__).with_name("stored") / "format-1", tmp_path / "old")
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))
    return folder


def test_named_chat_templates_travel_and_go_with_their_model(load, reference, saved):
    load(saved).save(saved)
    assert transformers.AutoTokenizer.from_pretrained(saved).chat_template == {"default": "w3", "tools": "w4"}
    save_other(reference, saved)
    assert not (saved / TEMPLATE).parent.exists()


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", TEMPLATE])
def test_an_edited_file_is_neither_overwritten_nor_removed(reference, saved, name):
    edited = (saved / name).read_bytes() + b" "
    (saved / name).write_bytes(edited)
    for _ in range(2):  # Resharding in place keeps the edit, which is the user's afterwards too.
        before = contents(saved)
        with pytest.raises(SaveError, match=f"{name}, which was edited"):
            save_other(reference, saved)
        assert contents(saved) == before
        shard(ModelFolder(saved), saved, 3, None)
        assert (saved / name).read_bytes() == edited
    (saved / name).unlink()
    save_other(reference, saved)
    assert values_of(saved) == values_of(reference("gpt2").folder)


def test_an_edit_made_after_loading_is_kept(load, saved):
    model = load(saved)
    (saved / "generation_config.json").write_text('{"max_new_tokens": 3}')
    with pytest.raises(SaveError, match=r"generation_config\.json"):
        model.save(saved)


def test_a_link_in_place_of_the_templates_folder_is_not_followed(reference, saved, tmp_path):
    (saved / TEMPLATE).parent.rename(tmp_path / "shared")
    (saved / TEMPLATE).parent.symlink_to(tmp_path / "shared")
    with pytest.raises(SaveError, match="is a link"):
        save_other(reference, saved)
    assert (tmp_path / "shared" / "tools.jinja").exists()


def test_without_checksums_what_is_replaced_is_kept_aside(reference, unchecked):
    config = (unchecked / "config.json").read_bytes()
    save_other(reference, unchecked)
    assert values_of(unchecked) == values_of(reference("gpt2").folder)
    assert [path.read_bytes() for path in unchecked.glob("replaced-*/config.json")] == [config]


def test_without_checksums_a_newer_file_counts_as_edited(reference, unchecked):
    (unchecked / "generation_config.json").write_text("{}")
    with pytest.raises(SaveError, match=r"generation_config\.json, which was edited"):
        save_other(reference, unchecked)
    shard(ModelFolder(unchecked), unchecked, 1, None)
    assert list(json.loads((unchecked / "shardwise.json").read_text())["companion_crc32c"]) == ["config.json"]
    assert not list(unchecked.glob("replaced-*"))


def test_a_folder_saved_with_the_unscaled_context_still_opens(load, reference, tmp_path):
    theirs = reference("llama-linear_rope")
    folder = ModelFolder(theirs.folder)
    family, spec = folder.describe(_core.WeightFormat.dense)
    tensors, spec.context = folder.tensors(family, spec), theirs.model.config.max_position_embeddings
    _core.save_tensors(
        tmp_path, folder.companion_files(), spec, choose_dtype(tensors, None), 2, tensors, lambda *_: None
    )
    assert_matches(load(tmp_path), theirs, length=300)
