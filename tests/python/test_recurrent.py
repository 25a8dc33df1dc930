"""Recurrent state is carried through chunks, pre-emption, snapshots and kept caches, and stays right for long."""

import copy

import numpy as np
import pytest
import transformers

import shardwise
from cases import RECURRENT, fields_of
from reference import TOLERANCE, Reference, decode, decode_error, error, load_with, randomised
from shardwise import _core
from shardwise.errors import ConfigError, InputError
from test_plan import plan

MECHANISMS = ["qwen3_5", "nemotron_h", "lfm2"]


@pytest.mark.parametrize("tokens", [1, 2, 67])
@pytest.mark.parametrize("case", RECURRENT)
@pytest.mark.covering("case tokens")
def test_a_prompt_may_be_cut_anywhere(reference, device, case, tokens):
    source = reference(case)
    with load_with(source, device=device, tp=2, max_batched_tokens=tokens) as model:
        assert decode_error(model, source, [source.prompt(70), source.prompt(3, seed=1)], 5) < TOLERANCE


@pytest.mark.parametrize("case", MECHANISMS)
def test_a_sequence_that_loses_its_state_gets_the_same_bits_again(reference, device, case):
    source = reference(case)
    prompts = [source.prompt(60, seed) for seed in range(3)]
    (planned,) = plan(source.folder, "--device", device, "--dtype", "float32", "--length", 60, "--batch", 2)["ranks"]
    options = {"device": device, "reproducible": True}
    with load_with(source, **options) as model:
        expected = decode(model, prompts, 140)
    with load_with(source, kv_cache_bytes=planned["kv_cache"] * 3 // 2, prefix_cache=True, **options) as model:
        found = decode(model, prompts, 140)
        assert model._engine.stats().preemptions > 0
    assert [logits.tobytes() for _, logits in found] == [logits.tobytes() for _, logits in expected]


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (3, 1), (1, 2)])
@pytest.mark.parametrize("case", RECURRENT)
@pytest.mark.covering("case tp")
def test_the_next_turn_runs_less_than_a_page_again(load, reference, case, tp, pp):
    source = reference(case)
    model, chat = load(source, tp=tp, pp=pp, prefix_cache=True), source.prompt(90)
    chat += model.generate(chat, max_new_tokens=110, eos_token_id=None).token_ids
    assert decode_error(model, source, [[*chat, 3, 4]], 4) < TOLERANCE
    assert model._engine.stats().prefix_hit_tokens == 192
    assert decode_error(model, source, [[*chat[:85], 5, 6]], 4) < TOLERANCE  # As if the answer had been rewritten.
    assert model._engine.stats().prefix_hit_tokens == 192 + 64


def run_pass(model, prompt, **fields):
    request = _core.RequestSpec()
    request.prompt, request.scored_positions, request.keeps_cache = prompt, [len(prompt) - 1], True
    for name, value in fields.items():
        setattr(request, name, value)
    (ticket,) = model._engine.submit([request])
    return ticket, ticket.result().logits


@pytest.mark.parametrize("case", MECHANISMS)
def test_any_number_of_passes_go_on_from_a_kept_state(load, reference, case):
    source = reference(case)
    model, prompt = load(source, tp=2), source.prompt(20)
    first, _ = run_pass(model, prompt[:-1])
    kept, _ = run_pass(model, prompt[-1:], past=first.id, past_length=19)
    for tokens in ([5], [6, 7], [8]):
        _, logits = run_pass(model, tokens, past=kept.id, past_length=20)
        assert error(logits, source.logits(prompt + tokens)[-1]) < TOLERANCE
    with pytest.raises(InputError, match="cache of 20 tokens cannot go back to 15"):
        run_pass(model, [5], past=kept.id, past_length=15)
    with pytest.raises(InputError, match="padding=1 would enter"):
        run_pass(model, prompt, padding=1)


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("case", MECHANISMS)
def test_plan_counts_the_state(reference, device, case, tp):
    source = reference(case)
    planned = plan(source.folder, "--device", device, "--tp", tp, "--length", 60, "--batch", 5)["ranks"]
    with shardwise.load(source.folder, device=device, tp=tp) as model:
        model.generate([source.prompt(50)] * 5, max_new_tokens=10)
        assert [rank.kv_cache for rank in model.memory()] == [rank["kv_cache"] for rank in planned]


def test_a_cache_too_small_for_one_state_is_refused(load, reference):
    with pytest.raises(ConfigError, match="and one sequence's recurrent state; allow at least"):
        load(reference("qwen3_5"), kv_cache_bytes=1000)


def deviation(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2))


@pytest.mark.parametrize("case", MECHANISMS)
def test_bfloat16_does_not_drift_over_thousands_of_tokens(device, tmp_path, case):
    """Some heads remember a thousand tokens. A state in bfloat16 would not even decay by so little."""
    model_type, fields = fields_of(case)
    fields = copy.deepcopy(fields) | {"max_position_embeddings": 4096}
    if case == "nemotron_h":  # A choice among experts would make the error a matter of luck.
        fields |= {"num_experts_per_tok": fields["n_routed_experts"], "n_group": 1, "topk_group": 1}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    theirs = randomised(transformers.AutoModelForCausalLM.from_config(config).eval())
    for name, parameter in theirs.named_parameters():
        if name.endswith("A_log"):
            parameter.data[::2] = -7
    source = Reference.saved(theirs.bfloat16().float(), tmp_path)
    with load_with(source, device=device, dtype="bfloat16", tp=2) as model:
        prompt = source.prompt(2500)
        ((tokens, decoded),) = decode(model, [prompt], 600)
        prefilled = model.logits(prompt + tokens[:-1])[-600:]
    narrow = source.in_type("bfloat16", "cpu")
    narrow.model.set_experts_implementation("eager")  # The default takes only rows of whole 16 bytes.
    exact, rounded = (each.logits(prompt + tokens[:-1])[-600:] for each in (source, narrow))
    for found in (decoded, prefilled):
        assert deviation(found, exact) < deviation(rounded, exact)
