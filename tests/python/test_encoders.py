"""BERT, RoBERTa and DistilBERT through init_inference: the engine runs the body, and PyTorch the head."""

import copy

import pytest
import torch
import transformers

import needs
import shardwise
from cases import ENCODERS
from reference import TOLERANCE, build_model, error, quantized_tensors, save_word_tokenizer
from shardwise import loading
from shardwise.checkpoints.folder import ModelFolder
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.filling import fill


def padded_batch(model, lengths, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(2, 131, mask.shape, generator=generator).where(mask == 1, model.config.pad_token_id)
    batch = {"input_ids": ids, "attention_mask": mask}
    if model.config.model_type != "distilbert":
        batch["token_type_ids"] = torch.randint(3, mask.shape, generator=generator)
    return {name: tensor.to(device) for name, tensor in batch.items()}


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize("case", ENCODERS)
@torch.no_grad()
def test_every_state_of_a_padded_batch(wrap, case, tp):
    theirs, lengths = build_model(case, "MaskedLM"), [200, 1, 70, 130, 5]  # More than one step of the CPU.
    engine, real = wrap(copy.deepcopy(theirs), tp), padded_batch(theirs, lengths)["attention_mask"] == 1
    expected = theirs(**padded_batch(theirs, lengths), output_hidden_states=True)
    found = engine(**padded_batch(theirs, lengths, engine.device), output_hidden_states=True)
    for ours, wanted in zip(
        [found.logits, *found.hidden_states], [expected.logits, *expected.hidden_states], strict=True
    ):
        assert error(ours.cpu()[real], wanted[real]) < TOLERANCE


@pytest.mark.parametrize(("dtype", "kernels"), [("float32", "sm_90"), ("float16", "sm_90"), ("bfloat16", "sm_80")])
@torch.no_grad()
def test_a_sequence_that_is_longer_than_a_step(wrap, monkeypatch, dtype, kernels):
    monkeypatch.setenv("SHARDWISE_GPU_KERNELS", kernels)
    theirs = build_model("bert-head_80", "MaskedLM").bert
    batch, narrow = padded_batch(theirs, [555]), copy.deepcopy(theirs).to(getattr(torch, dtype))
    expected, engine = theirs(**batch)[0], wrap(copy.deepcopy(theirs), dtype=dtype)
    bound = max(2 * error(narrow(**batch)[0], expected), TOLERANCE)
    assert error(engine(**padded_batch(theirs, [555], engine.device))[0], expected) < bound


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@torch.no_grad()
def test_steps_of_one_shape_keep_their_own_tokens(wrap, dtype):
    """A GPU replays such steps from a graph."""
    theirs = build_model("bert", "MaskedLM").bert
    engine, narrow = wrap(copy.deepcopy(theirs), 1, dtype=dtype), copy.deepcopy(theirs).to(getattr(torch, dtype))
    for turn, lengths in enumerate([[7]] * 3 + [[128]] * 3 + [[70, 20, 30], [70, 25, 25], [30, 70, 20], [7]]):
        batch = padded_batch(theirs, lengths)
        batch["input_ids"], real = (batch["input_ids"] + turn) % 131, batch["attention_mask"] == 1
        expected, found = theirs(**batch)[0][real], engine(**{k: v.to(engine.device) for k, v in batch.items()})[0]
        assert error(found.cpu()[real], expected) < max(2 * error(narrow(**batch)[0][real], expected), TOLERANCE)


@pytest.mark.parametrize("task", ["SequenceClassification", "QuestionAnswering", "MultipleChoice"])
@pytest.mark.parametrize("case", [*ENCODERS, "xlm-roberta"])
@torch.no_grad()
def test_heads_and_poolers_stay_in_pytorch(wrap, case, task):
    theirs = build_model(case, task)
    engine, ids = wrap(copy.deepcopy(theirs)), padded_batch(theirs, [9, 9])["input_ids"]
    ids = ids[None] if task == "MultipleChoice" else ids
    assert error(engine(ids.to(engine.device))[0], theirs(ids)[0]) < TOLERANCE


@pytest.mark.parametrize("case", ENCODERS)
@torch.no_grad()
def test_embeddings_in_place_of_ids(wrap, case):
    theirs = build_model(case, "MaskedLM").base_model
    engine, ids = wrap(copy.deepcopy(theirs)), padded_batch(theirs, [9])["input_ids"]
    embeddings = engine.module.get_input_embeddings()(ids.to(engine.device))
    assert error(engine(inputs_embeds=embeddings)[0], theirs(ids)[0]) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "task", "inputs"),
    [
        ("fill-mask", "MaskedLM", {"inputs": "DeepSpeed is w9 w4"}),
        ("text-classification", "SequenceClassification", {"inputs": "DeepSpeed is w7"}),
        ("question-answering", "QuestionAnswering", {"question": "w3 w4", "context": "DeepSpeed is w7 w8"}),
        ("feature-extraction", "MaskedLM", {"inputs": "DeepSpeed is"}),
    ],
)
def test_pipelines(wrap, device, tmp_path, name, task, inputs):
    if name not in transformers.pipelines.get_supported_tasks():
        needs.skip("transformers", f"transformers {transformers.__version__} has no {name} pipeline")
    save_word_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, mask_token="w9", pad_token="<unk>")
    model = build_model("bert", task)
    pipe = transformers.pipeline(
        name, model.bert if name == "feature-extraction" else model, tokenizer=tokenizer, device=device
    )

    def numbers():
        result = pipe(*inputs.values()) if "inputs" in inputs else pipe(**inputs)
        entries = result if isinstance(result, list) else [result]
        return torch.tensor([entry["score"] if isinstance(entry, dict) else entry for entry in entries])

    expected = numbers()
    pipe.model = wrap(pipe.model)
    assert error(numbers(), expected) < TOLERANCE


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("case", "quantize"), [*zip(ENCODERS, [None, "int8", "int4"], strict=True), ("bert-head_80", None)]
)
@torch.no_grad()
def test_the_same_bits_on_any_ranks_and_in_any_batch(wrap, case, quantize, dtype):
    theirs, found = build_model(case, "MaskedLM").base_model, set()
    for tp in range(1, theirs.config.num_attention_heads + 1):
        engine = wrap(copy.deepcopy(theirs), tp, dtype=dtype, quantize=quantize, reproducible=True)
        batch = padded_batch(theirs, [200, 3, 70, 130], engine.device)
        alone = {name: rows[2:3, :70] for name, rows in batch.items()}
        found |= {state.float().cpu().numpy().tobytes() for state in (engine(**batch)[0][2, :70], engine(**alone)[0])}
    assert len(found) == 1


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("case", ENCODERS)
@torch.no_grad()
def test_quantised_weights_match_transformers_on_their_values(wrap, tmp_path, case, quantize):
    theirs = build_model(case, "MaskedLM").base_model
    theirs.save_pretrained(tmp_path)
    engine = wrap(copy.deepcopy(theirs), 1, quantize=quantize, replace_with_kernel_inject=False)
    found, exact = engine(**padded_batch(theirs, [70], engine.device))[0], theirs(**padded_batch(theirs, [70]))[0]
    fill(Anatomy(theirs), quantized_tensors(tmp_path, quantize)[1], torch.device("cpu"), torch.float32)
    assert error(found, theirs(**padded_batch(theirs, [70]))[0]) < TOLERANCE < error(found, exact)


@torch.no_grad()
def test_quantised_and_saved(wrap, tmp_path):
    theirs = build_model("roberta", "SequenceClassification")
    theirs.save_pretrained(tmp_path / "whole")
    loading.shard(ModelFolder(tmp_path / "whole"), tmp_path / "shards", 3, "float16", "int8")
    engines = [
        wrap(copy.deepcopy(theirs), dtype=torch.int8, checkpoint=source) for source in (None, tmp_path / "shards")
    ]
    batch = padded_batch(theirs, [9, 4], engines[0].device)
    assert torch.equal(engines[0](**batch).logits, engines[1](**batch).logits)


def test_refusals(wrap):
    theirs = build_model("bert", "MaskedLM")
    with pytest.raises(shardwise.Error, match="int8 contradicts quantize='int4'"):
        wrap(theirs, dtype=torch.int8, quantize="int4")
    engine, ids = wrap(theirs), torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(shardwise.Error, match="token type 3 is unknown"):
        engine(ids, token_type_ids=3 * ids)
    with pytest.raises(shardwise.Error, match="context holds 256"):
        engine(ids.repeat(1, 70))
