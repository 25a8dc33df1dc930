"""Padding, packed sequences and 4D masks in a wrapped model's forward pass, against transformers."""

import copy
import inspect

import numpy as np
import pytest
import torch

import shardwise
from cases import ENCODERS, FAMILIES
from reference import TOLERANCE, build_model, error
from shardwise.compat.cache import CACHE

pytestmark = pytest.mark.usefixtures("no_gradients")


def additive(seen, hidden=-3e38):
    return torch.where(seen, 0.0, hidden)


def tree_mask(parents):
    """Each token attends to itself and to all that its parent does."""
    seen = torch.eye(len(parents), dtype=torch.bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            seen[token] |= seen[parent]
    return seen[None, None]


def positions_of(*lengths):
    return torch.cat([torch.arange(length) for length in lengths])


@pytest.mark.parametrize("case", [*FAMILIES, "falcon-alibi", "llama-dynamic_rope"])
def test_right_padding_packing_and_the_loss_in_every_family(wrap, reference, case):
    theirs, engine = copy.deepcopy(reference(case).model), wrap(reference(case))
    inputs = reference(case).batch([66, 65, 63], "right")  # Fewer pads than any window holds, across a page's edge.
    inputs["labels"] = inputs["input_ids"]
    found, expected = (model(**inputs, output_hidden_states=True) for model in (engine, theirs))
    assert error(found.logits, expected.logits) < TOLERANCE
    assert error(found.hidden_states[1], expected.hidden_states[1]) < TOLERANCE
    assert error(found.loss, expected.loss) < TOLERANCE

    if case != "falcon-alibi":
        ids, positions = inputs["input_ids"][:2, :16], torch.stack([positions_of(3, 1, 12), positions_of(16) + 2])
        for use_cache in (False, True):  # transformers separates the sequences only without a cache.
            packed = {"position_ids": positions, "use_cache": use_cache}
            assert error(engine(ids, **packed).logits, theirs(ids, **packed).logits) < TOLERANCE


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(("dtype", "kernels"), [("float32", "sm_90"), ("float16", "sm_90"), ("bfloat16", "sm_80")])
def test_long_padding_in_each_attention_kernel(wrap, reference, monkeypatch, dtype, kernels, reproducible):
    monkeypatch.setenv("SHARDWISE_GPU_KERNELS", kernels)
    theirs, inputs = reference("llama"), reference("llama").batch([230, 229, 70, 64, 1], "right")
    expected = theirs.model(**inputs).logits
    bound = max(2 * error(theirs.in_type(dtype, "cpu").model(**inputs).logits, expected), TOLERANCE)
    assert error(wrap(theirs, dtype=dtype, reproducible=reproducible)(**inputs).logits, expected) < bound


@pytest.mark.parametrize("case", ["gpt2", "opt", "bloom", "llama"])
def test_padding_in_the_middle_and_with_a_cache(wrap, reference, case):
    theirs, engine, ids = reference(case).model, wrap(reference(case)), torch.tensor([reference(case).prompt(12)] * 2)
    mask = torch.tensor([[1, 1, 0, 0, 1, 1, 0, 0, 0, 1, 0, 1], [1] * 5 + [0] * 7])
    first = engine(ids[:, :7], attention_mask=mask[:, :7])
    second = engine(ids[:, 7:], attention_mask=mask, past_key_values=first[CACHE])
    assert error(torch.cat([first.logits, second.logits], 1), theirs(ids, attention_mask=mask).logits) < TOLERANCE


@pytest.mark.parametrize(("case", "side"), [("llama", "left"), ("gpt2", "left"), ("mistral", "right")])
def test_the_loss_leaves_out_predictions_of_padding_that_attends_to_nothing(wrap, reference, case, side):
    theirs, engine, inputs = reference(case).model, wrap(reference(case)), reference(case).batch([20, 4], side)
    labels, defined = inputs["input_ids"], inputs["input_ids"].clone()
    defined[1, slice(1, 17) if side == "left" else slice(4 + 9, None)] = -100  # Mistral's window is 9.
    expected = theirs(**inputs, labels=defined, num_items_in_batch=7).loss
    assert error(engine(**inputs, labels=labels, num_items_in_batch=7).loss, expected) < TOLERANCE
    shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    assert error(engine(**inputs, labels=labels, shift_labels=shifted, num_items_in_batch=7).loss, expected) < TOLERANCE
    assert labels.min() == 0


def test_a_loss_that_needs_an_embedding_which_the_engine_lacks_is_refused(wrap, reference):
    theirs = reference("opt-projected_wide")
    engine, inputs = wrap(theirs), theirs.batch([9, 4], "right")
    with pytest.raises(shardwise.Error, match="set labels to -100 where attention_mask is 0"):
        engine(**inputs, labels=inputs["input_ids"])
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    assert error(engine(**inputs).loss, theirs.model(**inputs).loss) < TOLERANCE


def test_a_head_that_needs_an_embedding_which_the_engine_lacks_is_refused(wrap, reference):
    theirs = build_model("opt-projected_wide", "QuestionAnswering")
    engine = wrap(copy.deepcopy(theirs))
    inputs = reference("opt-projected_wide").batch([9, 4], "right")
    with pytest.raises(shardwise.Error, match="run each row without padding"):
        engine(**inputs)
    ids = inputs["input_ids"][:1]
    assert error(engine(ids).start_logits, theirs(ids).start_logits) < TOLERANCE


@pytest.mark.parametrize("case", ["gpt2", "gpt_neo", "llama"])
@pytest.mark.parametrize("hidden", [None, -torch.inf, -10_000.0])
def test_4d_masks_of_padding_and_of_blocks(wrap, reference, case, hidden):
    ids, causal = torch.tensor([reference(case).prompt(12)] * 3), torch.ones(12, 12, dtype=torch.bool).tril()
    columns, blocks = torch.arange(12), torch.block_diag(*(torch.ones(n, n) for n in (4, 1, 7))).bool()
    seen = torch.stack([causal & (columns >= 3), causal & (columns < 10), causal & blocks])[:, None]
    found = wrap(reference(case))(ids, attention_mask=seen if hidden is None else additive(seen, hidden)).logits
    expected, defined = reference(case).model(ids, attention_mask=additive(seen)).logits, seen[:, 0].any(-1)
    assert error(found.cpu()[defined], expected[defined]) < TOLERANCE


def test_random_trees_of_tokens_through_a_cache(wrap, reference):
    theirs, engine, random = reference("llama").model, wrap(reference("llama")), np.random.default_rng(0)
    ids = torch.tensor([reference("llama").prompt(90)])
    for _ in range(6):
        parents = [token - 1 if random.random() < 0.85 else random.integers(-1, token) for token in range(90)]
        seen = tree_mask(parents)
        positions, cache, pieces = seen[0].sum(-1) - 1, None, []
        for begin, end in [(0, 70), (70, 71), (71, 90)]:
            new = {"attention_mask": seen[:, :, begin:end, :end], "position_ids": positions[:, begin:end]}
            output = engine(ids[:, begin:end], **new, past_key_values=cache)
            cache, pieces = output[CACHE], [*pieces, output.logits]
        expected = theirs(ids, attention_mask=additive(seen), position_ids=positions).logits
        assert error(torch.cat(pieces, 1), expected) < TOLERANCE
    with pytest.raises(shardwise.Error, match="the cache holds several sequences in a row"):
        engine(ids[:, :1], past_key_values=cache)


def test_a_4d_mask_must_hold_the_models_window(wrap, reference):
    engine, ids = wrap(reference("mistral")), torch.tensor([reference("mistral").prompt(14)])
    causal = tree_mask(range(-1, 13))
    expected = reference("mistral").model(ids, attention_mask=additive(causal.triu(-8))).logits
    assert error(engine(ids, attention_mask=causal.triu(-8)).logits, expected) < TOLERANCE
    with pytest.raises(shardwise.Error, match=r"4D attention_mask to token 9 of row 0.*window of 9"):
        engine(ids, attention_mask=causal)


@pytest.mark.parametrize("case", ["mistral", "mpt"])
def test_padding_that_a_window_or_alibi_would_count_is_refused(wrap, reference, case):
    mask = torch.tensor([[1] * 5 + [0] * 3 + [1] * 5])
    with pytest.raises(shardwise.Error, match="attention_mask hides tokens in the middle of row 0"):
        wrap(reference(case))(mask, attention_mask=mask)


def test_other_masks_and_arguments_are_refused_by_name(wrap, reference):
    engine, ids, causal = wrap(reference("llama")), torch.tensor([[1, 2, 3, 4]]), tree_mask([-1, 0, 1, 2])
    for name, value in [
        ("attention_mask", torch.ones_like(causal)),
        ("attention_mask", causal.triu(-1)),
        ("attention_mask", causal.float()),
        ("attention_mask", causal.long()),
        ("attention_mask", additive(causal, torch.nan)),
        ("attention_mask", causal[..., :3]),
        ("attention_mask", causal[0]),
        ("attention_mask", torch.cat([causal, tree_mask([-1] * 4)] * 2, dim=1)),
        ("attention_mask", {"full_attention": causal}),
        ("cache_position", torch.arange(4) + 1),
        ("cu_seq_lens_k", torch.tensor([0, 2, 4])),
        ("encoder_hidden_states", torch.zeros(1, 4, 32)),
        ("is_causal", False),
        ("output_hidden_states", [1]),
        ("output_router_logits", True),
        ("position_bias", torch.zeros(1, 4, 4, 4)),
    ]:
        with pytest.raises(shardwise.Error, match=name):
            engine(ids, **{name: value})
    idle = {"cache_position": torch.arange(4), "is_causal": True, "token_type_ids": ids, "output_attentions": False}
    assert torch.equal(engine(ids, **idle).logits, engine(ids).logits)


def test_packing_that_only_some_attention_would_see_is_refused(wrap, reference):
    model, ids = copy.deepcopy(reference("llama").model), torch.tensor([[1, 2, 3, 4]])
    engine = wrap(model)
    model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(shardwise.Error, match="position_ids starts again"):
        engine(ids, position_ids=positions_of(2, 2)[None])


@pytest.mark.parametrize("case", ENCODERS)
def test_an_encoders_padding_packing_and_blocks(wrap, case):
    theirs = build_model(case, "QuestionAnswering")
    engine, ids = wrap(copy.deepcopy(theirs)), torch.arange(140).view(2, 70) % 129 + 2

    def compare(field, **inputs):
        found = engine(**{name: value.to(engine.device) for name, value in inputs.items()})
        assert error(found[field], theirs(**inputs)[field]) < TOLERANCE

    mask, answers = torch.stack([torch.arange(70) < 3, torch.arange(70) >= 5]).long(), torch.tensor([1, 9])
    compare("start_logits", input_ids=ids, attention_mask=mask)
    compare("loss", input_ids=ids, attention_mask=mask, start_positions=answers, end_positions=answers)
    if "position_ids" in inspect.signature(theirs.forward).parameters:
        compare("start_logits", input_ids=ids, position_ids=positions_of(30, 40).expand(2, -1) + 2)

    blocks = torch.block_diag(torch.ones(30, 30), torch.ones(40, 40)).bool()[None, None].to(engine.device)
    body, ids = engine.module.base_model, ids.to(engine.device)
    assert error(body(ids, attention_mask=blocks)[0][:, :30], body(ids[:, :30])[0]) < TOLERANCE
    with pytest.raises(shardwise.Error, match="4D attention_mask"):
        body(ids, attention_mask=blocks.tril())


def test_a_classifier_reads_its_first_position_even_if_that_is_padding(wrap):
    theirs, ids = build_model("bert", "SequenceClassification"), torch.arange(9)[None]
    engine = wrap(copy.deepcopy(theirs))
    found = engine(ids.to(engine.device), attention_mask=(ids > 2).to(engine.device)).logits
    assert error(found, theirs(ids, attention_mask=ids > 2).logits) < TOLERANCE
