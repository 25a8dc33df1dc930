"""LoRA adapters that requests choose. The reference is PEFT's own forward pass."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
from typer.testing import CliRunner

import shardwise
from adapters import train
from processes import reports, run_ranks
from publishers import publish, wide_model
from reference import TOLERANCE, Reference, build_model, decode, error, fed_back, load_with
from shardwise.cli import app
from shardwise.errors import ArgumentError, CheckpointError, ConfigError, InputError, NotFoundError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ALL = {"target_modules": "all-linear"}
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
# By case: the options of a first adapter, and the modules of a second, whose rank takes two chunks.
TARGETS = {
    "llama-cut_groups": (ALL | {"rank_pattern": {"k_proj": 33}, "use_rslora": True}, ["q_proj", "v_proj", "up_proj"]),
    "gpt2": (ALL, ["c_attn"]),
    "phi3": (ALL, ["gate_up_proj"]),
    "gptj": (ALL, ["fc_out"]),
    "gpt_neox": (ALL, ["query_key_value", "dense"]),
    "qwen3_5": (ALL, ["in_proj_a", "q_proj"]),
    "deepseek_v3": ({"target_modules": LATENT}, ["q_b_proj"]),
    "nemotron_h-latent": ({"target_modules": r".*(in_proj|latent_proj|shared_experts\.\w+_proj)"}, ["o_proj"]),
    "lfm2": (ALL, ["in_proj"]),
    "gemma4": (ALL, ["per_layer_input_gate"]),
}
CASE = "llama-cut_groups"
MIX = ["a", None, "b", "a", None, "b"]
LENGTHS = [70, 5, 21, 1, 18, 3]


class Tuned:
    """A base model and two adapters, each with its reference."""

    def __init__(self, base, folder, first, second):
        self.base = base
        self.references = {
            None: base,
            "a": train(base, folder / "a", **first),
            "b": train(base, folder / "b", seed=2, r=20, lora_alpha=9, target_modules=second),
        }
        self.lora = {name: folder / name for name in "ab"}
        self.prompts = [base.prompt(length, seed) for seed, length in enumerate(LENGTHS)]

    def on(self, make_base):
        """References with the same adapters on another form of the base model."""
        adapted = {name: peft.PeftModel.from_pretrained(make_base().model, path) for name, path in self.lora.items()}
        return {None: make_base()} | {name: Reference(model, self.lora[name]) for name, model in adapted.items()}

    def in_type(self, dtype, device):
        return self.on(lambda: self.base.in_type(dtype, device))

    def errors(self, model, references=None, steps=5):
        """Of each request of a mixed batch, over its decoding steps."""
        decoded = decode(model, self.prompts, steps, MIX)
        runs = zip(MIX, fed_back(self.prompts, decoded), decoded, strict=True)
        references = references or self.references
        return [error(logits, references[name].logits(ids)[-steps:]) for name, ids, (_, logits) in runs]

    def bits(self, model, mix=MIX):
        return [logits.tobytes() for _, logits in decode(model, self.prompts, 5, mix)]


def last_logits(references, runs, mix, steps):
    logits = {name: references[name].logits_of_each(runs) for name in set(mix)}
    return np.array([logits[name][row][-steps:] for row, name in enumerate(mix)])


@pytest.fixture(scope="module")
def tuned(reference, tmp_path_factory):
    made = {}

    def of_case(case=CASE):
        if case not in made:
            made[case] = Tuned(reference(case), tmp_path_factory.mktemp("lora"), *TARGETS[case])
        return made[case]

    return of_case


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("case", TARGETS)
def test_a_mixed_batch_matches_peft(load, tuned, case, tp):
    source = tuned(case)
    model, prompt = load(source.base, tp=tp, lora=source.lora), source.prompts[0]
    for name in source.lora:
        expected = source.references[name].logits(prompt)
        assert error(source.base.logits(prompt), expected) > 20 * TOLERANCE
        assert error(model.logits(prompt, adapter=name), expected) < TOLERANCE
    assert max(source.errors(model)) < TOLERANCE


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_lose_no_more_than_twice_what_peft_does(load, tuned, device, dtype):
    source = tuned()
    model, prompt = load(source.base, tp=2, dtype=dtype, lora=source.lora), source.prompts[0]
    for name, theirs in source.in_type(dtype, device).items():
        exact = source.references[name].logits(prompt)
        assert error(model.logits(prompt, adapter=name), exact) < 2 * error(theirs.logits(prompt), exact)


@pytest.mark.parametrize(("case", "quantize"), [(CASE, "int4"), ("gptj", "int8"), ("qwen3_5", "fp8")])
def test_adapters_stay_apart_from_quantised_weights(load, tuned, case, quantize):
    source = tuned(case)
    references = source.on(lambda: source.base.quantized(quantize))
    assert max(source.errors(load(source.base, tp=3, quantize=quantize, lora=source.lora), references)) < TOLERANCE


@pytest.mark.parametrize(("case", "form"), [("llama", "awq-32"), ("gptj", "ct-nvfp4")])
def test_adapters_run_over_a_checkpoint_that_came_quantised(load, tmp_path, case, form):
    """Group scales give a parallel block two output products."""
    source = Tuned(publish(wide_model(case), form, tmp_path), tmp_path, ALL, ["q_proj"])
    assert max(source.errors(load(source.base, tp=3, dtype="float32", lora=source.lora))) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "dtype", "quantize"),
    [(CASE, "float16", None), (CASE, "bfloat16", "int4"), ("gpt_neox", "float32", None), ("qwen3_5", "bfloat16", None)],
)
def test_reproducible_bits_depend_on_neither_ranks_nor_neighbours(load, tuned, case, dtype, quantize):
    source, options = tuned(case), {"dtype": dtype, "quantize": quantize, "reproducible": True}
    model = load(source.base, lora=source.lora, **options)
    mixed = source.bits(model)
    for split in ({"tp": 3}, {"tp": 2, "pp": 2}):
        assert source.bits(load(source.base, lora=source.lora, **split, **options)) == mixed
    for name in ("a", "b", None):
        alike = source.bits(model if name else load(source.base, **options), [name] * len(MIX))
        assert [own == other for own, other in zip(mixed, alike, strict=True)] == [each == name for each in MIX]
    assert decode(model, source.prompts[2:3], 5, MIX[2:3])[0][1].tobytes() == mixed[2]


def test_a_step_without_adapters_has_the_bits_of_a_model_without_any(load, tuned):
    source, none = tuned(), [None] * len(MIX)
    with_adapters, without = (load(source.base, dtype="float16", lora=lora) for lora in (source.lora, None))
    assert source.bits(with_adapters, none) == source.bits(without, none)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_graph_serves_any_mix_of_adapters(load, tuned, device, dtype):
    """Batches of one shape follow each other, so a GPU replays the first one's graphs for the others.

    In float32 only reproducible steps of this many rows are captured.
    """
    source, is_exact = tuned(), dtype == "float32"
    model = load(source.base, lora=source.lora, dtype=dtype, reproducible=is_exact)
    prompts, rounded = [source.base.prompt(4, seed) for seed in range(40)], source.in_type(dtype, device)
    for mix in (["a", "b"] * 20, ["b"] * 39 + [None], [None, "a", "a", "b"] * 10):
        decoded = decode(model, prompts, 4, mix)
        runs = fed_back(prompts, decoded)
        exact, theirs = (last_logits(each, runs, mix, 4) for each in (source.references, rounded))
        bound = TOLERANCE if is_exact else 2 * error(theirs, exact)
        assert error(np.array([logits for _, logits in decoded]), exact) < bound


def test_processes_give_the_bits_of_one_rank(load, tuned, device):
    source = tuned()
    model = load(source.base, reproducible=True, lora=source.lora)
    options = {"max_new_tokens": 8, "eos_token_id": [], "logprobs": True}
    expected = [model.generate([1, 2, 3], adapter=name, **options).logprobs for name in ("a", None)]
    script = Path(__file__).with_name("scripts") / "lora.py"
    found = reports(run_ranks(device, 2, script, source.base.folder, source.lora["a"], device)[0])
    assert found == [{"1": expected, "2": expected}] * 2


def test_every_call_takes_an_adapter(load, tuned):
    source = tuned()
    model, prompt = load(source.base, lora=source.lora, reproducible=True), source.prompts[1]
    options = {"max_new_tokens": 8, "eos_token_id": None}
    expected = {name: each.generate(prompt, **options) for name, each in source.references.items()}
    assert len(set(map(tuple, expected.values()))) == 3
    own = [None, {"adapter": "b"}, {"adapter": None}]
    results = model.generate([prompt] * 3, adapter="a", prompt_options=own, logprobs=True, **options)
    assert [result.token_ids for result in results] == [expected["a"], expected["b"], expected[None]]
    assert [token for chunk in model.stream(prompt, adapter="b", **options) for token in chunk.token_ids] == expected[
        "b"
    ]
    assert model.score(prompt, results[0], adapter="a").logprobs == results[0].logprobs
    assert "2 adapters" in repr(model)


def test_the_prefix_cache_keeps_adapters_apart(load, tuned):
    source = tuned()
    model, prompt = load(source.base, lora=source.lora, prefix_cache=True), source.base.prompt(140)
    for hit_tokens in (0, 128):
        for name, theirs in source.references.items():
            before = model._engine.stats().prefix_hit_tokens
            assert error(decode(model, [prompt], 1, [name])[0][1], theirs.logits(prompt)[-1:]) < TOLERANCE
            assert model._engine.stats().prefix_hit_tokens - before == hit_tokens


@pytest.mark.parametrize("drafter", ["lookup", "base"])
def test_speculation_changes_no_token(tuned, device, drafter):
    source, outcomes = tuned(), []
    prompts, own = [[1, 2, 3] * 9] * 3, [{"adapter": name} for name in MIX[:3]]
    for speculate in (None, source.base.folder if drafter == "base" else drafter):
        options = {"device": device, "reproducible": True, "speculate": speculate, "drafts": 3 * bool(speculate)}
        with load_with(source.base, lora=source.lora, **options) as model:
            results = model.generate(prompts, prompt_options=own, max_new_tokens=60, eos_token_id=[], logprobs=True)
        outcomes.append([(result.token_ids, result.logprobs) for result in results])
    assert outcomes[0] == outcomes[1]
    assert results[0].drafted_tokens + results[2].drafted_tokens > 0


def test_the_plan_counts_what_the_engine_holds(load, tuned, device):
    source = tuned()
    flags = [f"--lora={name}={folder}" for name, folder in source.lora.items()]
    flags += ["--tp=2", f"--device={device}", "--threads=2", "--length=200", "--json"]
    planned = json.loads(CliRunner().invoke(app, ["plan", str(source.base.folder), *flags]).stdout)
    model = load(source.base, tp=2, lora=source.lora)
    model.generate(source.base.prompt(150), max_new_tokens=50, adapter="a")
    assert planned["adapters"] == ["a", "b"]
    for expected, held, plain in zip(planned["ranks"], model.memory(), load(source.base, tp=2).memory(), strict=True):
        assert expected["weights"] == held.weights > plain.weights
        assert held.workspace == pytest.approx(expected["workspace"], rel=0.03)


@pytest.mark.parametrize("keep_weights", [True, False])
def test_adapters_outlast_sleep_and_an_update_of_the_base(load, tuned, keep_weights):
    source = tuned()
    model = load(source.base, tp=2, lora=source.lora)
    before = source.bits(model)
    model.sleep(keep_weights=keep_weights)
    model.update_weights(source.base.model)
    assert source.bits(model) == before


def test_saving_is_refused_and_a_saved_base_takes_adapters(load, tuned, tmp_path):
    source = tuned()
    with pytest.raises(ConfigError, match="holds no adapters"):
        load(source.base, lora=source.lora).save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    load(source.base, tp=2).save(tmp_path / "saved")
    assert max(source.errors(load(tmp_path / "saved", tp=3, lora=source.lora))) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("llama", {"modules_to_save": ["lm_head"]}, "replaces lm_head.weight.*load the adapter itself"),
        ("llama", {"target_modules": ["lm_head"]}, "lm_head.weight.*load the adapter itself"),
        ("llama", {"target_modules": ["embed_tokens"]}, "embed_tokens.weight.*load the adapter itself"),
        ("llama-biased", {"bias": "lora_only"}, r"replaces .*_proj\.bias.*load the adapter itself"),
        ("llama-biased", {"lora_bias": True}, r"changes .*_proj\.bias.*load the adapter itself"),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, "changes .*kv_b_proj.weight.*load the adapter itself"),
        ("llama", {"use_dora": True}, "use_dora=True.*merge_and_unload"),
    ],
)
def test_what_cannot_stay_unmerged_is_refused_by_name(reference, tmp_path, case, options, message):
    train(reference(case), tmp_path, **options)
    with pytest.raises(ConfigError, match=message):
        shardwise.load(reference(case).folder, device="cpu", lora={"a": tmp_path})


def test_mistakes_are_named(reference, tuned, tmp_path):
    source = tuned()
    encoder = Reference.saved(build_model("bert", "MaskedLM"), tmp_path)
    for folder, lora, kind, message in [
        (source.base.folder, str(source.lora["a"]), ArgumentError, "lora=.* is a str"),
        (source.base.folder, {"a": 3}, ArgumentError, r"lora\['a'\]=3"),
        (source.base.folder, {"": source.lora["a"]}, ConfigError, "empty name"),
        (source.base.folder, {"a": source.base.folder}, NotFoundError, "adapter a.* has no adapter_config.json"),
        (reference("llama").folder, source.lora, CheckpointError, "adapter a .* do not fit this model"),
        (encoder.folder, source.lora, ConfigError, "only a model that generates"),
    ]:
        with pytest.raises(kind, match=message):
            shardwise.load(folder, device="cpu", lora=lora)
    with shardwise.load(source.base.folder, device="cpu", threads=1, lora=source.lora) as model:
        with pytest.raises(InputError, match="prompt 1: adapter='c' is not loaded; use a, b or None"):
            model.generate([[1], [2]], prompt_options=[None, {"adapter": "c"}])
        with pytest.raises(ArgumentError, match="adapter=0"):
            model.logits([1], adapter=0)
        assert np.isfinite(model.logits([1], adapter="a")).all()
