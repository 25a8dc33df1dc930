"""Pipeline stages change where the layers run, and no result."""

import concurrent.futures
import json
import shutil

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import cases
import shardwise
from processes import SCRIPTS, reports, run_ranks, start_by_hand
from reference import (
    TOLERANCE,
    assert_matches,
    build_model,
    decode,
    decode_error,
    error,
    load_with,
    save_word_tokenizer,
    values_of,
)
from shardwise import _core, devices, links
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import ModelFolder, make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.cli import app
from shardwise.distributed.job import Job
from shardwise.errors import ConfigError
from shardwise.families import describe
from test_batching import PAGE_BYTES
from test_blocks import mixed_spec, start
from test_reproducible import outcome

# What crosses a boundary or is held twice: norms of each placement, projections, tied heads, and experts.
EDGES = [
    "opt-post_norm_projected",
    "opt-projected_wide",
    "opt-no_final_norm",
    "bloom-residual_after_norm",
    "gpt2-scaled_by_depth",
    "gpt2-narrower_than_ranks",
    "llama-biased",
    "falcon-grouped",
    "qwen3_moe-every_other",
]


def run_pass(engine, prompt, embeddings=None, **fields):
    request = _core.RequestSpec()
    request.prompt = prompt
    if embeddings is not None:
        request.set_embeddings(embeddings)
    for name, value in fields.items():
        setattr(request, name, value)
    return engine.submit([request])[0].result()


@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("case", [*cases.FAMILIES, *EDGES, *(case for case in cases.RECENT if case != "gemma4")])
@pytest.mark.covering
def test_every_family_matches(load, reference, case, tp):
    assert_matches(load(reference(case), tp=tp, pp=2), reference(case), length=140)


def test_layers_that_share_keys_stay_on_one_stage(load, reference):
    with pytest.raises(shardwise.Error, match="pp=2 would part layers that share keys and values"):
        load(reference("gemma4"), pp=2)
    assert_matches(load(reference("gemma4-one_shared"), tp=2, pp=2), reference("gemma4-one_shared"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", [*cases.FAMILIES, *EDGES, "gemma3_text-five_windows"])
@pytest.mark.covering
def test_the_bits_are_those_of_one_rank(load, reference, case, dtype):
    source, options = reference(case), {"reproducible": True, "dtype": dtype}
    prompt, crowd = source.prompt(150), [source.prompt(1 + 9 * seed, seed) for seed in range(7)]
    alone = outcome(load(source, **options), prompt)
    for tp, pp in [(1, source.model.config.num_hidden_layers), (2 + len(case) % 3, 2)]:
        assert outcome(load(source, tp=tp, pp=pp, **options), prompt, crowd, 3) == alone, (tp, pp)


@pytest.mark.parametrize(("case", "quantize"), [("llama-biased", "int8"), ("mixtral", "int4"), ("gpt2", "int4")])
def test_quantised_weights_give_the_bits_of_one_rank(load, reference, case, quantize):
    source, options = reference(case), {"reproducible": True, "quantize": quantize}
    prompt = source.prompt(90)
    assert outcome(load(source, tp=2, pp=2, **options), prompt) == outcome(load(source, **options), prompt)


def test_a_stage_may_have_no_attention(device):
    spec, ids = mixed_spec(), [7 * index % 131 for index in range(200)]
    tensors, options = random_tensors(spec, _core.DType.float32), {"device": device, "reproducible": True}
    with start(spec, tensors, **options) as model:
        alone = outcome(model, ids)
    with start(spec, tensors, tp=2, pp=4, prefix_cache=True, **options) as model:
        assert outcome(model, ids) == alone
        assert [rank.kv_cache == 0 for rank in model.memory()[::2]] == [False, True, False, False]


@pytest.mark.parametrize("case", ["llama-256", "bloom-residual_after_norm", "opt-post_norm_projected"])
def test_hidden_states_embeddings_and_the_token_table(load, reference, case):
    source = reference(case)
    model, prompt = load(source, tp=2, pp=min(source.model.config.num_hidden_layers, 3)), source.prompt(150)
    with torch.no_grad():
        expected = [state[0] for state in source.model(torch.tensor([prompt]), output_hidden_states=True).hidden_states]
        table = source.model.get_input_embeddings()(torch.tensor(prompt)).numpy()
    states = run_pass(model._engine, prompt, hidden_states=_core.HiddenStates.ALL).hidden.reshape(
        len(expected), 150, -1
    )
    for ours, theirs in zip(states, expected, strict=True):
        assert error(ours[:, : theirs.shape[1]], theirs) < TOLERANCE
    assert np.array_equal(model._engine.look_up(prompt).reshape(table.shape), table)
    given = {"embeddings": table.ravel(), "hidden_states": _core.HiddenStates.LAST}
    last = run_pass(model._engine, [source.model.config.vocab_size] * 150, **given).hidden.reshape(150, -1)
    assert error(last[:, : table.shape[1]], expected[-1]) < TOLERANCE


@pytest.mark.parametrize("case", cases.ENCODERS)
def test_the_engine_runs_encoders_in_stages_too(device, tmp_path, case):
    theirs, prompt = build_model(case, "MaskedLM"), [2 + 5 * index % 120 for index in range(130)]
    theirs.save_pretrained(tmp_path)
    family, spec = describe((folder := ModelFolder(tmp_path)).config())
    with torch.no_grad():
        expected = theirs.base_model(torch.tensor([prompt]), position_ids=torch.arange(130)[None])[0][0]
    with start(spec, folder.tensors(family, spec), device=device, tp=2, pp=2) as model:
        found = run_pass(model._engine, prompt, hidden_states=_core.HiddenStates.LAST).hidden
    assert error(found.reshape(130, -1), expected) < TOLERANCE


@pytest.mark.parametrize("max_batched_tokens", [1, 7, 0])
def test_a_crowd_of_unequal_prompts(reference, device, max_batched_tokens):
    source = reference("qwen3_moe-every_other")
    prompts = [source.prompt(1 + 5 * row % 23, seed=row) for row in range(19)]
    with load_with(source, device=device, pp=4, max_batched_tokens=max_batched_tokens) as model:
        assert decode_error(model, source, prompts, 8) < TOLERANCE


@pytest.mark.parametrize("case", ["gpt2", "phi3-long_rope"])
def test_preemption_changes_no_bit(load, reference, case):
    """phi3 also starts again when it passes 68 tokens, while its last token is still on the way."""
    source = reference(case)
    prompts = [source.prompt(55 + row, seed=row) for row in range(6)]
    tight = load(source, pp=2, reproducible=True, kv_cache_bytes=3 * PAGE_BYTES // 2)
    ours, wanted = (decode(model, prompts, 30) for model in (tight, load(source, reproducible=True)))
    assert [logits.tobytes() for _, logits in ours] == [logits.tobytes() for _, logits in wanted]
    assert tight._engine.stats().preemptions > 0


def test_windows_and_the_prefix_cache(load, reference):
    source = reference("gemma3_text-five_windows")
    staged, whole = load(source, pp=4, prefix_cache=True, reproducible=True), load(source, reproducible=True)
    shared = source.prompt(400)
    for prompts in ([shared], [[*shared, 5, 6], [*shared[:390], 7]]):
        ours, wanted = (decode(model, prompts, 4) for model in (staged, whole))
        assert [logits.tobytes() for _, logits in ours] == [logits.tobytes() for _, logits in wanted]
    assert staged._engine.stats().prefix_hit_tokens == 400 + 384


def test_a_stage_of_windows_holds_no_pages_for_a_stage_without(load, reference):
    source = reference("qwen2")
    assert source.model.config.layer_types == ["full_attention", "sliding_attention"]
    staged, whole = load(source, pp=2), load(source)
    for model in (staged, whole):
        model.generate(source.prompt(100), max_new_tokens=1)
    assert [2 * rank.kv_cache for rank in staged.memory()] == [whole.memory()[0].kv_cache] * 2
    assert_matches(staged, source, length=200)


def test_an_abandoned_stream_frees_its_pages_and_disturbs_nobody(load, reference):
    source = reference("llama-256")
    model = load(source, pp=3, reproducible=True)
    alone = model.generate([5, 9], max_new_tokens=60).token_ids
    kept, abandoned = (model.stream([5, 9], max_new_tokens=count) for count in (60, 250))
    next(abandoned)
    abandoned.close()
    assert [token for piece in kept for token in piece.token_ids] == alone
    assert_matches(model, source)


@pytest.mark.parametrize(("case", "tp", "pp"), [("llama-256", 1, 3), ("llama-256", 2, 2), ("gpt2-head_64", 3, 2)])
def test_a_rank_holds_what_was_planned(device, load, reference, case, tp, pp):
    source = reference(case)
    model, prompt = load(source, tp=tp, pp=pp, threads=tp * pp), source.prompt(190)
    model.generate([prompt] * 8, max_new_tokens=60)
    setup = _core.Setup(tp * pp, _core.DType.float32, device != "cpu", 1, 8, 250)
    setup.stages = pp
    for planned, held in zip(_core.estimate_memory(model._spec, setup), model.memory(), strict=True):
        assert (held.weights, held.kv_cache) == (planned.weights, planned.kv_cache)
        total = planned.weights + planned.kv_cache + planned.workspace
        assert held.weights + held.kv_cache + held.workspace == pytest.approx(total, rel=0.03)


def estimate(spec, tp, pp):
    setup = _core.Setup(tp * pp, _core.DType.float16, True, 1, 4, 1024)
    setup.stages = pp
    return _core.estimate_memory(spec, setup)


@pytest.mark.parametrize(("tp", "pp"), [(1, 2), (2, 4)])
def test_stages_share_out_the_weights_and_the_cache(tp, pp):
    spec = describe(make_config(*SHAPES["llama-3-8b"]))[1]
    (whole,), ranks = estimate(spec, 1, 1), estimate(spec, tp, pp)
    assert sum(rank.weights for rank in ranks) == pytest.approx(whole.weights, rel=1e-3)
    assert [rank.kv_cache for rank in ranks] == [whole.kv_cache // (tp * pp)] * (tp * pp)


def test_the_advice_names_stages_where_tp_cannot_help():
    spec = describe(make_config("llama", {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 2048}))[1]

    def misfit(tp, pp):
        setup = _core.Setup(tp * pp, _core.DType.float16, True, 1)
        setup.stages = pp
        return _core.explain_misfit(spec, setup, [_core.FreeMemory("a GPU", str(n), 2 * 10**9) for n in range(tp * pp)])

    assert "it would fit with tp=2 and pp=4 with such a device for each rank" in misfit(1, 1)
    assert "it would fit with tp=1 and pp=8 " in misfit(1, 2)
    assert [misfit(*split) is None for split in [(2, 3), (2, 4), (1, 7), (1, 8)]] == [False, True, False, True]


@pytest.mark.parametrize(("case", "quantize"), [("gpt2", None), ("llama-biased", "int8"), ("mixtral", None)])
def test_a_saved_folder_holds_each_value_once_and_loads_at_any_split(load, reference, tmp_path, case, quantize):
    source, options = reference(case), {"reproducible": True, "quantize": quantize}
    models = {"staged": load(source, tp=3, pp=2, **options), "whole": load(source, **options)}
    areas = {}
    for name, model in models.items():
        model.save(tmp_path / name)
        manifest = json.loads((tmp_path / name / "shardwise.json").read_text())
        slices = [piece for rank in manifest["ranks"] for piece in rank["slices"].values()]
        areas[name] = sum(np.ptp(piece["outputs"]) * np.ptp(piece["inputs"]) for piece in slices)
        assert (manifest["version"], len(manifest["ranks"])) == (2, len(model.memory()))
    assert areas["staged"] == areas["whole"]
    prompt = source.prompt(40)
    for name, split in [("staged", {}), ("staged", {"tp": 2}), ("whole", {"pp": 2})]:
        loaded = load(tmp_path / name, reproducible=True, **split)
        assert loaded.logits(prompt).tobytes() == models["whole"].logits(prompt).tobytes()


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_the_commands_take_pp(device, reference, tmp_path):
    folder = shutil.copytree(reference("gpt2").folder, tmp_path / "model")
    save_word_tokenizer(folder)
    assert "4 ranks in float32" in command("shard", folder, tmp_path / "out", "--tp", 2, "--pp", 2).stderr
    assert values_of(tmp_path / "out") == values_of(folder)
    flags = ["--device", device, "--threads", 2]
    staged, whole = (command("generate", folder, "w5 w9", "--max-new-tokens", 9, *flags, "--pp", n) for n in (2, 1))
    assert staged.stdout == whole.stdout != ""
    assert "2 ranks in 2 stages on" in staged.stderr
    verified = command("verify", folder, "--pp", 2, "--tp", 2, "--new-tokens", 3, *flags)
    assert (verified.exit_code, "4 ranks in 2 stages" in verified.stdout) == (0, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 3}, "pp=3 is more than the model's 2 layers; use pp=2 or fewer"),
        ({"pp": 0}, "pp=0 is not a stage count"),
        ({"pp": 2, "tp": 5}, "tp=5 is more than the model's 4 attention heads"),
        ({"pp": 2, "device": ["cpu"] * 3}, "names 3 devices for pp=2; name one a rank, which makes tp times pp"),
        ({"pp": 2, "tp": 2, "device": ["cpu"] * 2}, "names 2 devices for tp=2 and pp=2"),
        ({"pp": 4000, "tp": 4000}, "make 16000000 ranks"),
    ],
)
def test_a_bad_split_is_refused(reference, options, message):
    with pytest.raises(ConfigError, match=message):
        shardwise.load(reference("gpt2").folder, **{"device": "cpu", **options})


def test_load_prints_the_advice_on_links_once(load, reference, monkeypatch, capsys):
    folder = reference("gpt2").folder
    capsys.readouterr()
    monkeypatch.setattr(links, "advice", lambda spec, placed, device, **_: f"{placed.stage_ranks} on {device}")
    load(folder, tp=2, pp=2, device="cpu")
    assert capsys.readouterr().err == "2 on cpu\n"


def test_devices_are_counted_stage_by_stage():
    assert devices.engine_options(device="cuda", tp=2, pp=3).devices.names == [f"cuda:{rank}" for rank in range(6)]
    assert devices.engine_options(device=["cpu"] * 6, pp=2).devices.stage_ranks == 3
    with pytest.raises(ConfigError, match="started 3 processes, which cannot form pp=2 equal stages"):
        devices.engine_options(device="cpu", pp=2, job=Job(0, 3, 0, 3))


def test_a_server_answers_as_on_one_rank(device, tmp_path):
    from servers import save_tiny, serving  # They need the server's packages.

    def ask(client, seed):
        fields = {"seed": seed, "max_tokens": 30, "stop": ["ab"], "presence_penalty": 0.5, "logprobs": 2, "n": 2}
        return client.complete(prompt="x" * (70 + seed), echo=seed % 2 == 0, **fields).choices

    folder = save_tiny(tmp_path).folder
    with serving(folder, device=device) as alone:
        expected = [ask(alone, seed) for seed in range(8)]
    with serving(folder, device=device, pp=2) as staged, concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: ask(staged, seed), range(8))) == expected


@pytest.mark.parametrize(("ranks", "hosts"), [(4, None), (2, "ab"), (4, "aabb")])
def test_stages_as_processes(device, load, reference, tmp_path, ranks, hosts):
    source = reference("llama-biased")
    variables = {"hosts": hosts if device == "cpu" else "abcd"} if hosts else {}  # NCCL takes a GPU once on a host.
    found = reports(run_ranks(device, ranks, SCRIPTS / "stages.py", source.folder, tmp_path, **variables)[0])
    alone, threads = load(source, reproducible=True), load(source, tp=ranks // 2, pp=2, reproducible=True)
    prompt = list(range(130))
    states = run_pass(alone._engine, prompt, hidden_states=_core.HiddenStates.ALL).hidden
    prompts = [prompt[: 1 + 20 * row] for row in range(5)]
    sampled = alone.generate(prompts, do_sample=True, seed=0, max_new_tokens=20, logprobs=True)
    assert len(found) == ranks
    assert found[0]["led"] == [out.token_ids for out in sampled]
    for number, rank in enumerate(found):
        assert f"{ranks} ranks in 2 stages as processes" in rank["summary"]
        assert ("across hosts" in rank["summary"]) == (hosts is not None)
        assert rank["weights"] == threads.memory()[number].weights
        assert rank["sampled"] == [[out.token_ids, out.logprobs] for out in sampled]
        assert "different options" in rank["other_pp"]
        with np.load(tmp_path / f"{number}.npz") as arrays:
            assert np.array_equal(arrays["logits"], alone.logits(prompt))
            assert np.array_equal(arrays["states"], states)
            assert np.array_equal(arrays["table"], alone._engine.look_up(prompt))
    assert values_of(tmp_path / "saved") == values_of(source.folder)


@pytest.mark.parametrize(("victim", "hosts"), [(0, None), (1, None), (1, "ab")])
def test_a_killed_stage_ends_the_other(device, reference, victim, hosts):
    results = start_by_hand(device, 2, SCRIPTS / "killed_stage.py", reference("bloom").folder, victim, hosts=hosts)
    survivor = results[1 - victim]
    assert survivor.returncode == 0, survivor.stderr
    (found,) = reports(survivor.stdout)
    assert found["failure"].startswith("StateError")
    assert f"rank {victim}" in found["failure"]
