"""Our pre-sharded folders. tests/cpp/sanitized interrupts saves and fuzzes the parsers."""

import codecs
import copy
import fcntl
import json
import os
import resource
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise
from cases import FAMILIES, RECENT, SHAPES
from processes import SCRIPTS, reports, run, run_ranks
from reference import TOLERANCE, assert_matches, error, meta_model, save_word_tokenizer, values_of
from shardwise.checkpoints.folder import ModelFolder, make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.errors import CheckpointError, SaveError
from shardwise.families import describe
from shardwise.loading import shard

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def saved(reference, tmp_path):
    shard(ModelFolder(reference("llama").folder), tmp_path / "saved", 2, None)
    return tmp_path / "saved"


def rank_file(folder, rank=1):
    (path,) = folder.glob(f"rank-{rank}-*")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


@pytest.mark.parametrize("case", [*FAMILIES, *SHAPES, *RECENT, "gemma4-everything", "nemotron_h-latent"])
def test_saved_at_two_ranks_and_loaded_at_any(load, reference, tmp_path, case):
    prompt, original = reference(case).prompt(40), load(reference(case), tp=2)
    original.save(tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "moved é")
    assert values_of(moved) == values_of(reference(case).folder)
    assert np.array_equal(load(moved, tp=2).logits(prompt), original.logits(prompt))
    for ranks in (1, 3):
        assert_matches(load(moved, tp=ranks), reference(case))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_files_do_not_depend_on_the_back_end(load, reference, tmp_path, dtype):
    theirs = reference("llama-cut_groups")
    model = load(theirs, tp=4, dtype=dtype)
    model.save(tmp_path / "engine")
    shard(ModelFolder(theirs.folder), tmp_path / "direct", 4, dtype)
    for rank in range(4):
        one, other = (safetensors.deserialize(rank_file(tmp_path / n, rank).read_bytes()) for n in ("engine", "direct"))
        assert dict(one) == dict(other)
    assert np.array_equal(load(tmp_path / "direct", tp=4).logits([5, 9]), model.logits([5, 9]))


def test_a_reader_needs_only_the_documented_format(reference, saved):
    manifest = json.loads((saved / "shardwise.json").read_text())
    expected = reference("llama").model.model.layers[1].mlp.down_proj.weight
    joined = torch.full_like(expected, torch.nan)
    for rank in manifest["ranks"]:
        place = rank["slices"]["layers.1.down.weight"]
        with safetensors.safe_open(saved / rank["path"], "pt") as file:
            joined[slice(*place["outputs"]), slice(*place["inputs"])] = file.get_tensor("layers.1.down.weight")
    assert torch.equal(joined, expected)


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*")), ids=lambda folder: folder.name)
@pytest.mark.parametrize("tp", [1, 2, 3])
def test_every_format_version_still_loads(load, tmp_path, folder, tp):
    expected = np.load(folder / "logits.npy")  # From transformers, for the ids 0, 1, 2 and so on.
    copied = shutil.copytree(folder, tmp_path / "copy")
    for _ in range(2):  # The second time, from the newest version that has replaced it.
        model = load(copied, dtype="float32", tp=tp)
        assert error(model.logits(list(range(len(expected)))), expected) < TOLERANCE
        model.save(copied)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_resharding_any_shape_keeps_every_value(tmp_path_factory, data):
    def number(least, most):
        return data.draw(st.integers(least, most))

    groups, folder = number(1, 4), tmp_path_factory.mktemp("resharded")
    heads = groups * number(1, 3)
    fields = {"num_attention_heads": heads, "num_key_value_heads": groups, "head_dim": 2 * number(1, 12)}
    fields |= {"hidden_size": heads * number(1, 9), "intermediate_size": number(1, 300), "vocab_size": number(3, 200)}
    fields |= {name: data.draw(st.booleans()) for name in ("attention_bias", "mlp_bias", "tie_word_embeddings")}
    config = make_config("llama", {**fields, "num_hidden_layers": 1})
    spec, dtype = describe(config)[1], shardwise._core.DType.float16
    tensors, companions = random_tensors(spec, dtype), {"config.json": config.to_json_string().encode()}
    shardwise._core.save_tensors(folder, companions, spec, dtype, number(1, heads), tensors, lambda *_: None)

    shard(ModelFolder(folder), folder, number(1, heads), "float32")
    with shardwise.load(folder, tp=number(1, heads), device="cpu", threads=1) as model:
        model.save(folder)
    assert values_of(folder) == values_of((spec, tensors))


def test_the_tokenizer_and_settings_travel(reference, tmp_path):
    source = shutil.copytree(reference("gpt2").folder, tmp_path / "source")
    save_word_tokenizer(source)
    (source / "generation_config.json").write_text('{"max_new_tokens": 7}')
    result = run([sys.executable, "-m", "shardwise", "shard", source, tmp_path / "out", "--tp", 3])
    assert "3 ranks in float32" in result.stderr
    with shardwise.load(source, device="cpu") as model:
        expected = model.generate("DeepSpeed is")
        shutil.rmtree(source)
        model.save(tmp_path / "again")
    for name in ("out", "again"):
        assert shardwise.load(tmp_path / name, device="cpu").generate("DeepSpeed is").text == expected.text
    assert len(expected.token_ids) == 7
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("is").input_ids == [2]


def test_saving_again_replaces_only_our_files(reference, saved):
    (saved / "notes.txt").write_text("mine")
    shard(ModelFolder(reference("gpt2").folder), saved, 1, None)
    assert values_of(saved) == values_of(reference("gpt2").folder)
    assert len(list(saved.glob("rank-*"))) == 1
    assert (saved / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "shardwise.json"])
def test_saving_overwrites_nothing_of_others(reference, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(SaveError, match=name):
        shard(ModelFolder(reference("gpt2").folder), tmp_path, 2, None)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_failed_save_loses_nothing(load, reference, saved):
    before, model = contents(saved), load(reference("gpt2"), tp=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(SaveError, match="File too large"):
            model.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(SaveError, match=r"config\.json"):
        model.save(saved / "config.json")
    other_saver = os.open(saved, os.O_RDONLY)
    fcntl.flock(other_saver, fcntl.LOCK_EX)
    with pytest.raises(SaveError, match="another process is saving"):
        model.save(saved)
    os.close(other_saver)
    assert contents(saved) == before
    assert_matches(model, reference("gpt2"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "bytes where the manifest says"),
        (lambda data: b"", "has 0 bytes"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "does not match its checksum"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "header that does not match"),
        (lambda data: (2**62).to_bytes(8, "little") + data[8:], "claims a header of"),
    ],
)
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_damaged_shard_is_named(load, saved, change, message, ranks):
    rank_file(saved).write_bytes(change(rank_file(saved).read_bytes()))
    with pytest.raises(CheckpointError, match=f"{rank_file(saved).name}.*{message}"):
        load(saved, tp=ranks)


def test_a_shard_that_is_missing_or_from_another_save(reference, saved, tmp_path):
    path = rank_file(saved)
    shard(ModelFolder(reference("llama-base").folder), tmp_path / "other", 2, None)
    for change in (path.unlink, lambda: shutil.copy(rank_file(tmp_path / "other"), path)):
        change()
        with pytest.raises(CheckpointError, match=path.name):
            shardwise.load(saved, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3), "has version 3.*update shardwise"),
        (lambda m: m["ranks"].pop(), "does not describe"),
        (lambda m: m["ranks"].reverse(), "does not describe"),
        (lambda m: m["ranks"].append(m["ranks"][0]), "is listed twice"),
        (lambda m: m["ranks"][0].update(path="../model.safetensors"), "not that of a file in the folder"),
        (lambda m: m["companions"].append("/tmp/x"), "not that of a file in the folder"),
        (lambda m: m["spec"].update(norm_epsilon=0.5), "does not describe"),
        (lambda m: m["spec"]["blocks"][1]["mlp"].update(width=2**24), "does not describe"),
        (lambda m: m["spec"]["blocks"][1]["mlp"].update(sinks=True), "field sinks is unknown"),
        (lambda m: m["spec"]["blocks"].insert(0, {"mamba": {}}), "mamba.* is of an unknown kind"),
        (lambda m: m["spec"]["layers"].append([2]), "has 2 in place of a whole number from 0 to 1"),
        (lambda m: m["spec"].update(hidden=2**40), "in place of a whole number"),
        (lambda m: m["ranks"][0]["slices"]["tokens.weight"].update(outputs=[0, 2**31 - 1]), "does not describe"),
    ],
)
def test_an_edited_manifest_is_named(saved, change, message):
    edit_json(saved / "shardwise.json", change)
    with pytest.raises(CheckpointError, match=rf"shardwise\.json.*{message}"):
        shardwise.load(saved, device="cpu")


def test_the_manifest_of_another_model(reference, saved, wrap):
    with pytest.raises(CheckpointError, match=r"shardwise\.json belongs to another model.*rotary.frequencies"):
        wrap(meta_model(reference("llama-base").model.config), checkpoint=saved)
    edit_json(saved / "config.json", lambda config: config.update(num_hidden_layers=1))
    with pytest.raises(CheckpointError, match=r"shardwise\.json belongs to another model.*layers"):
        shardwise.load(saved, device="cpu")


def test_json_as_editors_save_it(reference, saved):
    for path in saved.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert values_of(saved) == values_of(reference("llama").folder)


@pytest.mark.parametrize("inject", [True, False])
@pytest.mark.parametrize("case", FAMILIES)
def test_what_init_inference_saves_it_loads(wrap, reference, tmp_path, case, inject):
    theirs, options = reference(case), {"tp": 1 + inject, "replace_with_kernel_inject": inject}
    first = wrap(theirs, save_mp_checkpoint_path=str(tmp_path / "first"), **options)
    copied = shutil.copytree(tmp_path / "first", tmp_path / "copied")
    assert values_of(copied) == values_of(theirs.folder)
    rank_file(tmp_path / "first", 0).unlink()

    second = wrap(meta_model(theirs.model.config), checkpoint=str(copied / "ds_inference_config.json"), **options)
    inputs = theirs.batch([20], device=first.device)
    assert torch.equal(second(**inputs).logits, first(**inputs).logits)
    assert not any(tensor.is_meta for tensor in (*second.parameters(), *second.buffers()))


def test_a_copy_without_its_manifest_does_not_load_the_original(wrap, reference, tmp_path):
    wrap(reference("gptj"), save_mp_checkpoint_path=tmp_path / "original")
    copied = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    (copied / "shardwise.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"copy/shardwise\.json"):
        wrap(reference("gptj"), checkpoint=copied / "ds_inference_config.json")


@pytest.mark.parametrize("tp", [1, 2])
def test_a_refused_save_path_leaves_the_model_as_it_was(wrap, reference, tp):
    source = reference("gptj")
    model, before = copy.deepcopy(source.model), contents(source.folder)
    with pytest.raises(SaveError, match="choose another folder"):
        wrap(model, tp, dtype="half", replace_with_kernel_inject=False, save_mp_checkpoint_path=source.folder)
    assert (type(model), model.dtype, contents(source.folder)) == (type(source.model), torch.float32, before)


def test_a_meta_model_saves_its_checkpoints_settings(wrap, reference, tmp_path):
    files = shutil.copytree(reference("gptj").folder, tmp_path / "files")
    transformers.GenerationConfig(eos_token_id=[2, 92]).save_pretrained(files)
    wrap(meta_model(reference("gptj").model.config), checkpoint=files, save_mp_checkpoint_path=tmp_path / "saved")
    assert ModelFolder(tmp_path / "saved").generation_config()["eos_token_id"] == [2, 92]


def test_two_launches_save_and_load_gptj(device, reference, tmp_path):
    theirs = reference("gptj")
    theirs.save_pickles(tmp_path / "bins", files=2)
    save_word_tokenizer(tmp_path / "bins")
    launches = [reports(run_ranks(device, 2, SCRIPTS / "reshard.py", tmp_path, step)[0]) for step in ("save", "load")]
    assert launches[0] == launches[1] == [launches[0][0]] * 2

    exact = theirs.logits(list(range(20)))
    half = theirs.in_type("float16", device).logits(list(range(20)))
    assert error(np.array(launches[1][0]["logits"]), exact) <= 2 * error(half, exact)
    assert (tmp_path / "sharded/tokenizer.json").exists()
