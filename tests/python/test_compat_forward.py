"""A wrapped model's forward pass against transformers'."""

import copy
import functools
import time
from pathlib import Path

import pytest
import torch
import transformers

import shardwise
from cases import FAMILIES, RECENT
from reference import TOLERANCE, error
from shardwise.compat.cache import CACHE

ODD_STRUCTURES = ["opt-post_norm_projected", "opt-projected_wide", "bloom-residual_after_norm", "gpt2-untied"]

pytestmark = pytest.mark.usefixtures("no_gradients")


def assert_same_at_real_tokens(actual, expected, mask):
    assert error(actual.cpu()[mask.bool()], expected[mask.bool()]) < TOLERANCE


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("case", [*FAMILIES, *ODD_STRUCTURES, *RECENT])
@pytest.mark.covering
def test_logits_and_hidden_states_of_a_padded_batch(wrap, reference, case, side):
    inputs = reference(case).batch([70, 5, 1, 33], side)
    expected = reference(case).model(**inputs, output_hidden_states=True)
    engine = wrap(reference(case))
    actual = engine(**inputs, output_hidden_states=True)
    assert (actual.logits.device, actual.logits.dtype) == (engine.device, engine.dtype)
    for ours, theirs in zip(
        (actual.logits, *actual.hidden_states), (expected.logits, *expected.hidden_states), strict=True
    ):
        assert_same_at_real_tokens(ours, theirs, inputs["attention_mask"])
        assert ours.isfinite().all()


def test_right_padding_changes_no_real_position(wrap, reference):
    engine, ids = wrap(reference("gpt2")), reference("gpt2").prompt(9)
    padded = engine(torch.tensor([ids + [0] * 23]), attention_mask=torch.tensor([[1] * 9 + [0] * 23])).logits
    assert torch.equal(padded[:, :9], engine(torch.tensor([ids])).logits)


def test_hidden_states_of_a_batch_that_takes_several_steps(wrap, reference):
    inputs = reference("opt-2048").batch([1500, 900])
    actual = wrap(reference("opt-2048"))(**inputs, output_hidden_states=True, logits_to_keep=1)
    expected = reference("opt-2048").model(**inputs, output_hidden_states=True)
    assert error(actual.logits, expected.logits[:, -1:]) < TOLERANCE
    for ours, theirs in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert_same_at_real_tokens(ours, theirs, inputs["attention_mask"])


@pytest.mark.parametrize("case", ["gpt2", "gptj", "opt", "llama"])
def test_position_ids(wrap, reference, case):
    inputs = reference(case).batch([9, 9]) | {"position_ids": torch.tensor([[3], [2]]) * torch.arange(9) + 5}
    expected = reference(case).model(**inputs).logits
    assert error(reference(case).model(inputs["input_ids"]).logits, expected) > 100 * TOLERANCE
    assert error(wrap(reference(case))(**inputs).logits, expected) < TOLERANCE


@pytest.mark.parametrize("case", ["gpt2", "bloom", "opt-projected_wide", "llama"])
def test_embeddings_in_place_of_ids(wrap, reference, case):
    engine, theirs = wrap(reference(case), tp=3), reference(case).model
    inputs = reference(case).batch([7, 4])
    ids = inputs.pop("input_ids")
    embeddings = engine.get_input_embeddings()(ids)
    assert torch.equal(embeddings.cpu(), theirs.get_input_embeddings()(ids))
    expected = theirs(inputs_embeds=embeddings.cpu() * 2, **inputs).logits
    assert_same_at_real_tokens(
        engine(inputs_embeds=embeddings * 2, **inputs).logits, expected, inputs["attention_mask"]
    )


def test_token_types(wrap, reference):
    inputs = reference("gpt2").batch([6, 6]) | {"token_type_ids": torch.tensor([[0, 0, 0, 1, 1, 130]] * 2)}
    assert error(wrap(reference("gpt2"))(**inputs).logits, reference("gpt2").model(**inputs).logits) < TOLERANCE


@pytest.mark.parametrize("case", ["llama", "gemma2", "gemma3_text"])
def test_embeddings_are_scaled_where_transformers_scales_them(wrap, reference, case):
    theirs, engine, ids = reference(case).model, wrap(reference(case)), torch.tensor([reference(case).prompt(6)])
    embeddings = theirs.get_input_embeddings()(ids).detach()
    assert error(engine.module.get_input_embeddings()(ids), embeddings) < TOLERANCE
    assert error(engine(inputs_embeds=embeddings).logits, theirs(ids).logits) < TOLERANCE


@pytest.mark.parametrize("case", FAMILIES)
def test_loss_and_tuples(wrap, reference, case):
    inputs = reference(case).batch([8, 5], "right")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    loss, logits, _ = wrap(reference(case))(**inputs, labels=labels, return_dict=False)
    assert error(loss, reference(case).model(**inputs, labels=labels).loss) < TOLERANCE
    assert logits.shape == (2, 8, 131)


def test_chosen_logits_and_positional_arguments(wrap, reference):
    engine, inputs = wrap(reference("llama")), reference("llama").batch([9, 6])
    expected = reference("llama").model(**inputs).logits
    picks = torch.tensor([8, 4, 8, 3])
    assert error(engine(*inputs.values(), logits_to_keep=picks).logits, expected[:, picks]) < TOLERANCE
    assert error(engine(*inputs.values(), logits_to_keep=2).logits, expected[:, -2:]) < TOLERANCE


def test_the_engine_its_module_and_its_body_all_work(wrap, reference):
    model, ids = copy.deepcopy(reference("opt").model), torch.tensor([reference("opt").prompt(6)])
    engine = wrap(model)
    assert engine.module is model
    assert isinstance(model, transformers.OPTForCausalLM)
    assert torch.equal(engine(ids).logits, model(ids).logits)
    assert error(model.model(ids).last_hidden_state, reference("opt").model.model(ids).last_hidden_state) < TOLERANCE


@pytest.mark.parametrize("case", ["gpt2", "opt", "llama"])
@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification"])
def test_other_heads_stay_in_pytorch(wrap, reference, case, auto):
    theirs = getattr(transformers, auto).from_pretrained(reference(case).folder, pad_token_id=0).eval()
    inputs = reference(case).batch([8, 5], "right")
    engine = wrap(copy.deepcopy(theirs))
    actual, expected = engine(**{k: v.to(engine.device) for k, v in inputs.items()})[0], theirs(**inputs)[0]
    assert_same_at_real_tokens(actual, expected, inputs["attention_mask"] if auto == "AutoModel" else torch.ones(2))


def test_batches_of_changing_size(wrap, reference):
    engine = wrap(reference("gpt_neo"))
    for rows in (1, 4, 2):
        inputs = reference("gpt_neo").batch([12] * rows)
        assert error(engine(**inputs).logits, reference("gpt_neo").model(**inputs).logits) < TOLERANCE


def test_two_models_take_turns(wrap, reference):
    engines = {case: wrap(reference(case)) for case in ("llama", "llama-256")}
    for case in ("llama", "llama-256", "llama"):
        inputs = reference(case).batch([12])
        assert error(engines[case](**inputs).logits, reference(case).model(**inputs).logits) < TOLERANCE


@pytest.mark.parametrize("case", [*FAMILIES, *RECENT])
def test_a_pass_goes_on_from_the_returned_cache(wrap, reference, case):
    engine, inputs = wrap(reference(case)), reference(case).batch([70, 8, 2])
    ids, mask = inputs.values()
    cache, pieces = None, []
    for begin, end in [(0, 5), (5, 64), (64, 67), (67, 68), (68, 70)]:
        output = engine(ids[:, begin:end], attention_mask=mask[:, :end], past_key_values=cache, use_cache=True)
        cache = output[CACHE]
        pieces.append(output.logits)
    assert cache.get_seq_length() == 70
    assert_same_at_real_tokens(torch.cat(pieces, dim=1), reference(case).model(**inputs).logits, mask)


def test_copies_of_a_cache_go_their_own_ways(wrap, reference):
    engine, theirs, prefix = wrap(reference("llama")), reference("llama"), reference("llama").prompt(70)
    cache = transformers.DynamicCache()
    engine(torch.tensor([prefix]), past_key_values=cache)
    branches = [(copy.deepcopy(cache), list(prefix)) for _ in range(3)]
    branches[2][0].crop(-9)
    del branches[2][1][-9:]
    for step in range(3):
        for number, (branch, ids) in enumerate(branches):
            ids.append(10 * number + step)
            logits = engine(torch.tensor([ids[-1:]]), past_key_values=branch).logits[0]
            assert error(logits, theirs.logits(ids)[-1:]) < TOLERANCE
    assert cache.get_seq_length() == 70


def test_dropped_caches_free_their_pages(wrap, reference):
    engine, inputs = wrap(reference("gpt2")), reference("gpt2").batch([100] * 4)
    engine(**inputs)
    engine(**inputs)
    settled = engine.memory()
    for _ in range(20):
        engine(**inputs)
    assert engine.memory() == settled


def test_inputs_that_cannot_be_run(wrap, reference):
    engine, ids = wrap(reference("gpt2")), torch.tensor([[1, 2, 3]])
    cache, foreign = engine(ids)[CACHE], reference("gpt2").model(ids)[CACHE]
    for message, inputs in [
        ("exactly one of", {}),
        ("token id 131 is outside", {"input_ids": ids + 128}),
        ("whole numbers", {"input_ids": ids.float()}),
        ("at least one token", {"input_ids": ids[:, :0]}),
        (
            "257 tokens, but the model's context holds 256",
            {"input_ids": torch.ones(1, 257).long(), "position_ids": torch.ones(1, 257).long()},
        ),
        (r"give \[batch, tokens, 32\]", {"inputs_embeds": torch.zeros(1, 3, 31)}),
        ("position id 300", {"input_ids": ids, "position_ids": ids * 100}),
        ("position_ids has shape", {"input_ids": ids, "position_ids": ids[:, :2]}),
        ("4D attention_mask", {"input_ids": ids, "attention_mask": torch.ones(1, 1, 3, 3)}),
        (r"give one of shape \[1, 6\]", {"input_ids": ids, "attention_mask": ids, "past_key_values": cache}),
        ("masks other tokens", {"input_ids": ids, "attention_mask": torch.arange(6)[None], "past_key_values": cache}),
        ("cache has 1 rows", {"input_ids": ids.repeat(2, 1), "past_key_values": cache}),
        ("not made by this model", {"input_ids": ids, "past_key_values": foreign}),
        ("output_attentions is not supported", {"input_ids": ids, "output_attentions": True}),
    ]:
        with pytest.raises(shardwise.Error, match=message):
            engine(**inputs)
    with pytest.raises(shardwise.Error, match="cannot be read or written"):
        cache[0]
    assert error(engine(ids, past_key_values=cache).logits[0], reference("gpt2").logits([1, 2, 3] * 2)[3:]) < TOLERANCE


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_pytorchs_threads_do_not_spin_beside_the_engine(wrap, reference, request):
    engine = wrap(reference("gpt2"))
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    engine(torch.tensor([[1]]))
    before = set(Path("/proc/self/task").iterdir())
    assert torch.ones(1 << 20).sum() == 1 << 20
    helpers = set(Path("/proc/self/task").iterdir()) - before
    assert helpers, "the first pass should have sent PyTorch's threads away"
    engine(torch.tensor([[1]]))
    deadline = time.monotonic() + 30
    while any(map(Path.exists, helpers)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(Path.exists, helpers))
