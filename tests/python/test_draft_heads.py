"""Each kind of drafter drafts what its reference does. A wrong draft changes no token, so only these tests see it."""

import functools
import json
import re

import numpy as np
import pytest
import torch
import transformers

import needs
from drafters import (
    DEEP,
    HEADS,
    MTP_FAMILIES,
    MTP_ON_STREAMS,
    DraftModel,
    Mtp,
    MtpOnStreams,
    build_heads,
    build_variant,
    last_streams,
)
from reference import TOLERANCE, Reference, error, require_type
from shardwise import _core, devices
from shardwise.bench.drafters import HEAD_SHAPES
from shardwise.checkpoints.folder import ModelFolder
from shardwise.loading import load_folder
from test_cli import run

DRAFTS = 3
LOGITS = 5  # The largest of each draft's.
FEW_TOKENS = 6  # Then random drafts are often right.


MODELS = {"model-dense": "qwen3", "model-recurrent": "qwen3_5"}
MTP = {f"mtp-{case}": (case, False) for case in MTP_FAMILIES + MTP_ON_STREAMS}
MTP["mtp-fused_experts"] = ("qwen3_5_moe", True)
ALL = [*HEADS, *MTP, *MODELS]
ONE_OF_EACH = [
    "eagle3-speculators",
    "dflash-sliding",
    "dspark-speculators",
    "mtp-deepseek_v3",
    "mtp-qwen3_5",
    "mtp-qwen4_moe",
    "mtp-glm_moe_dsa",
    *MODELS,
]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Makes each named drafter once, and returns it after its target."""

    @functools.cache
    def saved(case, vocabulary, deep):
        model = build_variant(case, vocab_size=vocabulary, **DEEP if deep else {})
        return Reference.saved(model, tmp_path_factory.mktemp(case))

    @functools.cache
    def make(name, vocabulary=131):
        if name in MTP:
            case, fused = MTP[name]
            kind = MtpOnStreams if case in MTP_ON_STREAMS else Mtp
            heads = kind(case, tmp_path_factory.mktemp(name), fused_experts=fused, vocab_size=vocabulary)
            return heads.target, heads
        target = saved("llama", vocabulary, deep=True)
        if name in MODELS:
            return target, DraftModel(saved(MODELS[name], vocabulary, deep=False))
        *_, layout, options = HEADS[name]
        if layout == "transformers":
            require_type("muse_glimmer_assistant")
        fewer = {"draft_vocab": vocabulary - 1} if options.get("draft_vocab", 0) >= vocabulary else {}
        return target, build_heads(name, target, tmp_path_factory.mktemp(name), **fewer)

    return make


def draft(target, drafter, prompts, new_tokens, *, drafts=DRAFTS, temperature=0, max_batched_tokens=0, **placement):
    """For each prompt, all of its tokens and its rounds of drafts."""
    options = devices.engine_options(threads=2, timeout=60, **placement)
    options.max_batched_tokens = max_batched_tokens
    options.speculation.fixed_drafts, options.speculation.reports_drafts = drafts, True
    options.speculation.reported_logits = LOGITS if options.devices.ranks == 1 else 0
    requests = [_core.RequestSpec() for _ in prompts]
    for seed, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
        request.prompt, request.max_new_tokens = prompt, new_tokens
        request.sampling.temperature, request.seed = temperature, seed
    speculate = "mtp" if isinstance(drafter, Mtp) else drafter.folder
    with load_folder(ModelFolder(target.folder), options, None, speculate=speculate) as model:
        results = [ticket.result() for ticket in model._engine.submit(requests)]
    rounds = [[each for each in result.drafts if each.tokens] for result in results]
    assert all(len(row) == options.speculation.reported_logits for own in rounds for each in own for row in each.logits)
    return [(prompt + result.tokens, own) for prompt, result, own in zip(prompts, results, rounds, strict=True)]


def assert_drafts_match(drafter, ids, rounds, *, greedy=True):
    """A greedy draft may be any token within the tolerance of the best."""
    assert rounds
    for each in rounds:
        expected = drafter.logits(ids[: each.position], each.tokens)
        allowed, where = TOLERANCE * expected.abs().max(), f"the round at position {each.position}"
        if any(each.logits):
            columns, logits = torch.tensor(each.logits).unbind(-1)
            assert (logits - expected.gather(1, columns.long())).abs().max() < allowed, where
            assert (logits - expected.topk(LOGITS).values).abs().max() < allowed, where
        if greedy:
            chosen = torch.tensor([drafter.tokens.tolist().index(token) for token in each.tokens])
            assert (expected.amax(1) - expected.gather(1, chosen[:, None])[:, 0]).max() < allowed, where


def accepted_counts(rounds):
    return set(np.diff([each.position for each in rounds]) - 1)


@pytest.mark.parametrize("name", ALL)
def test_draft_logits_match_from_the_first_round_and_across_a_page_edge(pair, device, name):
    target, drafter = pair(name)
    prompt = target.prompt(59)
    [(ids, rounds)] = draft(target, drafter, [prompt], 12, device=device)
    assert rounds[0].position <= len(prompt) + 2
    assert rounds[-1].position > 65
    assert len(rounds[0].logits) == DRAFTS
    assert 0 in accepted_counts(rounds)
    assert_drafts_match(drafter, ids, rounds)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_draft_logits_match_after_any_number_of_accepted_drafts(pair, device, name):
    """Drafts are sampled with the model's noise, so a high temperature makes the two agree more often."""
    target, drafter = pair(name, FEW_TOKENS)
    [(ids, rounds)] = draft(target, drafter, [target.prompt(30)], 60, drafts=2, temperature=3, device=device)
    assert accepted_counts(rounds) == {0, 1, 2}
    assert_drafts_match(drafter, ids, rounds, greedy=False)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_draft_logits_match_in_a_batch_whose_prompts_are_read_in_chunks(pair, device, name):
    target, drafter = pair(name)
    prompts = [target.prompt(length, seed=length) for length in (2, 64, 131, 1)]
    for ids, rounds in draft(target, drafter, prompts, 12, max_batched_tokens=48, device=device):
        assert_drafts_match(drafter, ids, rounds)


@pytest.mark.parametrize(
    ("name", "drafts"), [("eagle3-midlayer", 15), ("dflash-z_lab", 4), ("dspark-deepspec", 5), ("mtp-qwen3_5", 7)]
)
def test_the_longest_drafts_match(pair, device, name, drafts):
    target, drafter = pair(name)
    [(ids, rounds)] = draft(target, drafter, [target.prompt(55)], drafts + 4, drafts=drafts, device=device)
    assert len(rounds[0].tokens) == drafts
    assert_drafts_match(drafter, ids, rounds[:3])


@pytest.mark.parametrize("split", [{"tp": 2}, {"tp": 3}, {"pp": 2}], ids=["tp2", "tp3", "pp2"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_greedy_drafts_match_on_several_ranks(pair, device, name, split):
    target, drafter = pair(name)
    for ids, rounds in draft(target, drafter, [target.prompt(61), target.prompt(5)], 6, device=device, **split):
        assert_drafts_match(drafter, ids, rounds)


@pytest.mark.usefixtures("no_gradients")
@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe", "deepseek_v32", "qwen4_moe"])
def test_the_mtp_reference_is_transformers(pair, case):
    if not hasattr(getattr(transformers, "modeling_layers", None), "MtpModel"):
        needs.skip("transformers", f"transformers {transformers.__version__} has no MtpModel")
    target, drafter = pair(f"mtp-{case}")
    model = transformers.AutoModelForCausalLM.from_pretrained(target.folder, attn_implementation="eager")
    # transformers knows the head's layer only by its number in the published models.
    if case == "deepseek_v32":  # Its config does not describe the head to transformers.
        model.config.update(
            {"num_mtp_layers": 1, "mtp_layer_types": ["indexed_attention"], "mtp_mlp_layer_types": ["sparse"]}
        )
    if not drafter.is_qwen:
        model._keys_to_ignore_on_load_unexpected = [re.escape(f"model.layers.{model.config.num_hidden_layers}.")]
    heads = transformers.modeling_layers.MtpModel.from_pretrained(model).eval()
    ids = target.prompt(20)
    if case in MTP_ON_STREAMS:
        states = last_streams(model, ids[:-1])[0][None]
    else:
        states = model(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states[-1]
    _, logits, _ = heads(torch.tensor([ids[1:]]), states, None, torch.arange(1, len(ids))[None], None)
    assert error(drafter.logits(ids, [0]), logits[0]) < TOLERANCE


@pytest.mark.usefixtures("no_gradients")
def test_the_dflash_reference_is_transformers(pair):
    target, drafter = pair("dflash-transformers")
    heads = transformers.AutoModel.from_pretrained(drafter.folder, attn_implementation="eager")
    ids = target.prompt(30)
    states = target.model(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
    context = torch.cat([states[layer + 1] for layer in heads.config.target_layer_ids], dim=-1)
    cache = transformers.cache_utils.DFlashCache(config=heads.config)
    cache.set_previous_accepted_tokens(len(ids) - 1)
    block = target.model.get_input_embeddings()(torch.tensor([drafter.block(ids)]))
    logits = target.model.lm_head(heads(block, context, cache=cache).last_hidden_state[0, 1:])
    assert error(drafter.logits(ids, [0] * len(logits)), logits) < TOLERANCE


def bench_rows(folder, device, *flags):
    sizes = ["--prompt-tokens", "8", "--new-tokens", "1", "--repeats", "1"]
    return json.loads(run("bench", str(folder), "--device", device, "--json", *sizes, *flags).stdout)


def test_bench_drafts_only_where_it_is_asked_to(pair, device):
    target, drafter = pair("eagle3-speculators")
    peers = ["--peer", "shardwise:tp=2", "--peer", "shardwise:no-speculate"]
    rows = bench_rows(target.folder, device, "--speculate", str(drafter.folder), *peers)
    rows += bench_rows(target.folder, device)
    assert ["drafts from" in row["description"] for row in rows] == [True, True, False, False]


@pytest.mark.parametrize("shape", ["mtp", *HEAD_SHAPES])
def test_bench_gives_each_shape_of_heads_random_weights(pair, device, shape):
    [row] = bench_rows(pair("model-dense")[0].folder, device, "--random-weights", "--speculate", shape)
    assert row["description"].endswith(f"drafts from random weights in the shape of {shape}")
