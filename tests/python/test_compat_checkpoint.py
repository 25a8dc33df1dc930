"""checkpoint= and save_mp_checkpoint_path cover the whole model."""

import copy
import json

import accelerate
import pytest
import torch
import transformers

import shardwise
from reference import TOLERANCE, build_model, error, meta_model
from shardwise.errors import CheckpointError, NotFoundError

IDS = torch.tensor([[130, 5, 9, 7]])
MODES = pytest.mark.parametrize("options", [{}, {"tp": 1, "replace_with_kernel_inject": False}], ids=["engine", "cast"])


def blank(model, device):
    """In training mode, as a constructor leaves it."""
    with shardwise.OnDevice(torch.float32, device):
        return type(model)(copy.deepcopy(model.config))


def output(model):
    return model(IDS.to(model.device))[0]


@MODES
@pytest.mark.parametrize(
    ("case", "task", "start"),
    [
        ("bert", "SequenceClassification", "cpu"),
        ("bert", "MaskedLM", "meta"),
        ("roberta", "MaskedLM", "cpu"),
        ("gpt2", "TokenClassification", "meta"),
    ],
)
def test_a_head_is_loaded_saved_and_loaded_again(wrap, tmp_path, options, case, task, start):
    theirs = build_model(case, task)
    theirs.save_pretrained(tmp_path / "whole")
    for source, saved in [("whole", "first"), ("first", "second"), ("second/ds_inference_config.json", "second")]:
        paths = {"checkpoint": tmp_path / source, "save_mp_checkpoint_path": tmp_path / saved}
        assert error(output(wrap(blank(theirs, start), **paths, **options)), output(theirs)) < TOLERANCE


def test_a_bare_body_takes_its_pooler_from_a_classifiers_file(wrap, tmp_path):
    theirs = build_model("bert", "SequenceClassification")
    torch.save(theirs.state_dict(), tmp_path / "weights.bin")
    engine = wrap(blank(theirs.bert, "meta"), checkpoint=tmp_path / "weights.bin")
    assert error(engine(IDS.to(engine.device)).pooler_output, theirs.bert(IDS).pooler_output) < TOLERANCE


@MODES
def test_a_head_that_the_checkpoint_lacks_stays_only_with_its_own_body(wrap, tmp_path, options):
    theirs = build_model("bert", "SequenceClassification")
    theirs.bert.save_pretrained(tmp_path)
    for start in ("cpu", "meta"):
        with pytest.raises(CheckpointError, match=r"has no classifier\.weight"):
            wrap(blank(theirs, start), checkpoint=tmp_path, **options)
    assert error(output(wrap(copy.deepcopy(theirs), checkpoint=tmp_path, **options)), output(theirs)) < TOLERANCE


def test_a_head_of_another_size_is_refused(wrap, tmp_path):
    theirs = build_model("bert", "SequenceClassification")
    theirs.save_pretrained(tmp_path)
    theirs.config.num_labels = 5
    with pytest.raises(CheckpointError, match=r"classifier\.weight.*\[2, 32\] where the model has \[5, 32\]"):
        wrap(blank(theirs, "meta"), checkpoint=tmp_path)


def test_a_config_differs_from_the_checkpoints_only_by_the_callers_edits(wrap, reference):
    folder, other = reference("llama").folder, reference("llama-epsilon").model
    with pytest.raises(CheckpointError, match=r"differ in norm_epsilon.*AutoConfig\.from_pretrained"):
        wrap(meta_model(other.config), checkpoint=folder)
    edited = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=other.config.rms_norm_eps)
    assert error(output(wrap(meta_model(edited), checkpoint=folder)), output(other)) < TOLERANCE


def test_a_description_without_files_stands_for_its_base_dir(wrap, reference, tmp_path):
    theirs, fields = reference("bloom"), {"type": "ds_model", "checkpoints": [], "version": 1.0}
    (tmp_path / "files.json").write_text(json.dumps(fields))
    for options in [
        {"checkpoint": tmp_path / "files.json", "base_dir": theirs.folder},
        {"checkpoint": fields | {"base_dir": theirs.folder}},
    ]:
        assert error(output(wrap(meta_model(theirs.model.config), **options)), output(theirs.model)) < TOLERANCE
    with pytest.raises(CheckpointError, match="at least one file, or a base_dir"):
        wrap(theirs, checkpoint=fields)
    with pytest.raises(NotFoundError, match="absent is no folder"):
        wrap(theirs, checkpoint=fields, base_dir=tmp_path / "absent")


def test_buffers_that_were_left_uninitialised_are_refused(wrap, reference):
    model = meta_model(reference("llama").model.config).to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.zero_()
    with pytest.raises(shardwise.Error, match=r"inv_freq is in no checkpoint.*to_empty"):
        wrap(model, checkpoint=reference("llama").folder)


def test_a_head_does_not_stay_on_a_body_that_differs_only_in_its_last_layer(wrap, tmp_path):
    model = build_model("bert", "SequenceClassification")
    tuned = copy.deepcopy(model.bert)
    tuned.encoder.layer[-1].output.dense.weight.data *= 2
    tuned.save_pretrained(tmp_path)
    with pytest.raises(shardwise.Error, match="does not belong with its other weights"):
        wrap(model, checkpoint=tmp_path)


def test_a_masked_language_model_without_its_ties_takes_its_checkpoint(wrap, tmp_path):
    theirs, ids = build_model("bert", "MaskedLM"), torch.arange(3, 20)[None]
    theirs.save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        model = type(theirs)(copy.deepcopy(theirs.config))
    engine = wrap(model, checkpoint=tmp_path)
    assert error(engine(ids.to(engine.device)).logits, theirs(ids).logits) < TOLERANCE
