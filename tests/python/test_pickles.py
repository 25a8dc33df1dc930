"""PyTorch's .bin files, and models that are filled from files."""

import argparse
import copy
import functools
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise
from cases import FAMILIES
from processes import failure_of, run
from reference import TOLERANCE, assert_matches, error, meta_model, values_of
from shardwise.checkpoints import archives, pickles
from shardwise.errors import CheckpointError, ConfigError, NotFoundError

save_old = functools.partial(torch.save, _use_new_zipfile_serialization=False)


@pytest.fixture
def single(reference, tmp_path):
    reference("gpt2").save_pickles(tmp_path)
    return tmp_path / "pytorch_model.bin"


@pytest.mark.parametrize(("case", "files"), [*((case, 3) for case in FAMILIES), ("gpt2", 1), ("llama", 1)])
def test_every_family(load, reference, tmp_path, case, files):
    reference(case).save_pickles(tmp_path, files)
    assert_matches(load(tmp_path, tp=2), reference(case))


@pytest.mark.parametrize("way", ["_places_on_meta", "_places_in_mapping"])
def test_weights_are_read_where_they_lie(reference, single, monkeypatch, way):
    """Also if they are transposed views of one buffer."""
    state = reference("gpt2").model.state_dict()
    flat = torch.cat([tensor.t().flatten() for tensor in state.values()]).split([t.numel() for t in state.values()])
    torch.save({name: part.view(t.t().shape).t() for (name, t), part in zip(state.items(), flat, strict=True)}, single)
    monkeypatch.delattr(pickles, "_read_whole")
    monkeypatch.setattr(pickles, "_places_on_meta", getattr(pickles, way))
    assert values_of(single.parent) == values_of(reference("gpt2").folder)


def test_a_flipped_bit_is_found_by_exactly_one_process(single):
    content = bytearray(single.read_bytes())
    content[max(archives.plain_records(single), key=lambda record: record.size).place + 100] ^= 1
    single.write_bytes(content)
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin.*does not match its checksum"):
        shardwise.load(single.parent, device="cpu")
    failures = []
    for process in range(3):
        with archives.sharing_checks(process, 3):
            failures.append(failure_of(lambda: pickles.read_pickle(single)))
    assert failures.count("no error") == 2


def test_an_archive_without_checksums(reference, single):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(reference("gpt2").model.state_dict(), single)
    finally:
        torch.serialization.set_crc32_options(True)
    assert values_of(single.parent) == values_of(reference("gpt2").folder)


def test_a_compressed_archive(reference, single):
    with zipfile.ZipFile(single) as plain:
        records = {name: plain.read(name) for name in plain.namelist()}
    with zipfile.ZipFile(single, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, record in records.items():
            packed.writestr(name, record)
    assert values_of(single.parent) == values_of(reference("gpt2").folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_format_from_before_archives(reference, tmp_path, dtype):
    model = copy.deepcopy(reference("gpt2").model).to(dtype)
    model.save_pretrained(tmp_path)
    expected = values_of(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    content = {"model": model.state_dict(keep_vars=True), "args": argparse.Namespace(size=1), "steps": torch.arange(3)}
    save_old(content | {"random": np.random.RandomState(0).get_state()}, tmp_path / "pytorch_model.bin")
    assert values_of(tmp_path) == expected
    assert pickles.read_pickle(tmp_path / "pytorch_model.bin").fields["args"].size == 1


def test_an_archive_that_another_tool_repacked(reference, single):
    with zipfile.ZipFile(single) as plain:
        records = {name: plain.read(name) for name in plain.namelist()}
    with zipfile.ZipFile(single, "w") as packed:
        for name in sorted(records, reverse=True):
            packed.writestr(name, records[name])
    assert values_of(single.parent) == values_of(reference("gpt2").folder)


@pytest.mark.parametrize("save", [torch.save, save_old])
def test_no_code_runs(single, save):
    marker = single.with_name("ran")

    class Marking:
        def __reduce__(self):
            return shutil.copy, (str(single), str(marker))

    save({"wte.weight": Marking()}, single)
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin would run shutil\.copy"):
        shardwise.load(single.parent, device="cpu")
    assert not marker.exists()


@pytest.mark.parametrize("keep", [0, 3, 5000, -30])
@pytest.mark.parametrize("save", [torch.save, save_old])
def test_a_truncated_file_is_named(reference, single, save, keep):
    save(reference("gpt2").model.state_dict(), single)
    single.write_bytes(single.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match=r"cannot read .*pytorch_model\.bin"):
        shardwise.load(single.parent, device="cpu")


def test_without_pytorch(single):
    code = f"import sys; sys.modules['torch'] = None; import shardwise; shardwise.load({str(single.parent)!r})"
    assert "MissingExtraError" in (errors := run([sys.executable, "-c", code]).stderr)
    assert "[torch]" in errors


@pytest.mark.filterwarnings("ignore:the config")
@pytest.mark.parametrize("save", [torch.save, save_old, None])
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    edits=st.lists(
        st.tuples(st.integers(-1500, 2500), st.binary(min_size=1, max_size=3) | st.just(b"99")), min_size=1, max_size=3
    )
)
def test_a_mutated_index_is_read_or_refused(reference, tmp_path_factory, save, edits):
    folder = shutil.copytree(reference("gpt2").folder, tmp_path_factory.mktemp("mutated"), dirs_exist_ok=True)
    name = "pytorch_model.bin" if save else "model.safetensors"
    if save:
        (folder / "model.safetensors").unlink()
        save(reference("gpt2").model.state_dict(), folder / name)
    data = bytearray((folder / name).read_bytes())
    for place, new in edits:
        data[place % len(data) : place % len(data) + len(new)] = new
    (folder / name).write_bytes(data)
    try:
        assert values_of(folder).keys() >= values_of(reference("gpt2").folder).keys()
    except CheckpointError as refusal:
        if name not in str(refusal):
            raise


@pytest.mark.parametrize("inject", [True, False])
@pytest.mark.parametrize("form", ["folder", "bin_folder", "description", "file"])
def test_a_meta_model_is_filled(wrap, reference, tmp_path, form, inject):
    theirs = reference("llama")
    theirs.model.save_pretrained(tmp_path / "parts", max_shard_size="30KB")
    theirs.save_pickles(tmp_path / "bins", 3)
    checkpoint = {
        "folder": tmp_path / "parts",
        "bin_folder": str(tmp_path / "bins"),
        "description": {
            "type": "BLOOM",
            "version": 1.0,
            "checkpoints": list(map(str, tmp_path.glob("parts/*tensors"))),
        },
        "file": theirs.folder / "model.safetensors",
    }[form]
    engine = wrap(meta_model(theirs.model.config), 1 + inject, replace_with_kernel_inject=inject, checkpoint=checkpoint)
    assert (
        error(engine(**theirs.batch([30], device=engine.device)).logits, theirs.model(**theirs.batch([30])).logits)
        < TOLERANCE
    )
    assert not any(tensor.is_meta for tensor in (*engine.parameters(), *engine.buffers()))


@pytest.mark.parametrize("inject", [True, False])
def test_the_checkpoint_wins_over_the_models_weights(wrap, reference, single, inject):
    theirs, options = reference("gpt2"), {"tp": 1 + inject, "replace_with_kernel_inject": inject}
    other = type(theirs.model)(copy.deepcopy(theirs.model.config)).eval()
    before = other(**theirs.batch([9])).logits
    state = theirs.model.state_dict()
    torch.save({name: value for name, value in state.items() if name != "transformer.h.1.ln_2.bias"}, single)
    with pytest.raises(CheckpointError, match=r"no tensor h\.1\.ln_2\.bias.*pytorch_model\.bin"):
        wrap(other, checkpoint=single, **options)
    with pytest.raises(NotFoundError, match=r"absent\.json"):
        wrap(other, checkpoint=single.with_name("absent.json"), **options)
    with pytest.raises(ConfigError, match="pass checkpoint="):
        wrap(meta_model(theirs.model.config), **options)
    assert torch.equal(other(**theirs.batch([9])).logits, before)

    engine = wrap(other, checkpoint=theirs.folder, **options)
    assert (
        error(engine(**theirs.batch([9], device=engine.device)).logits, theirs.model(**theirs.batch([9])).logits)
        < TOLERANCE
    )
