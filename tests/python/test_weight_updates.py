"""After an update a model has the bits of a fresh load. On a GPU, the tensors of most tests lie on that GPU."""

import copy
import functools
import gc
import os
import runpy
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwise
from cases import ENCODERS, FAMILIES, RECENT
from drafters import Mtp
from processes import SCRIPTS, reports, run_ranks
from publishers import publish, wide_model
from reference import Reference, build_model, config_of, decode, load_with, save_word_tokenizer, values_of
from shardwise import _core
from shardwise.errors import ArgumentError, ConfigError, InputError, StateError, UnsupportedError
from towers import WRAPPED

PROMPT = [130, *range(1, 70)]  # It fills a page, which the prefix cache keeps.
QUERY, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"
SPLITS = {"alone": {}, "tp3": {"tp": 3}, "tp2-pp2": {"tp": 2, "pp": 2}}
ENDLESS = 10**6


def bits(model):
    """Of a prompt, and of decoding steps, which a GPU replays from graphs."""
    return b"".join(each.tobytes() for each in (model.logits(PROMPT), decode(model, [PROMPT[:5]], 4)[0][1]))


def noisy(model, seed=1):
    model, noise = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data.mul_(1 + 0.2 * torch.randn(weight.shape, generator=noise))
    return model


def on(device, model):
    return copy.deepcopy(model).to(device)


def file_tensors(source, device):
    return {name: tensor.to(device) for name, tensor in load_file(source.folder / "model.safetensors").items()}


@pytest.fixture(scope="module")
def trained(reference, tmp_path_factory):
    """Each case with other weights."""
    return functools.cache(lambda case: Reference.saved(noisy(reference(case).model), tmp_path_factory.mktemp(case)))


def assert_follows_updates(model, source, device):
    """Dropped weights are zeros, so an update that missed one would show."""
    fresh = bits(model)
    model.sleep(keep_weights=False)
    model.update_weights(on(device, source.model))
    assert bits(model) == fresh
    model.update_weights(noisy(source.model).to(device))
    assert bits(model) != fresh
    tensors = file_tensors(source, device)
    table = {name: tensors.pop(name) for name in list(tensors) if ".shard_" in name}
    for pair in tensors.items():
        model.update_weights([pair])
    if table:
        with pytest.raises(InputError, match="give all of its parts in one call"):
            model.update_weights(list(table.items())[:-1])
        model.update_weights(table)
    assert bits(model) == fresh


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("case", FAMILIES | RECENT)
@pytest.mark.covering
def test_a_family_takes_a_live_model_and_single_tensors_of_its_files(load, reference, device, case, split, dtype):
    source = reference(case)
    assert_follows_updates(load(source, dtype=dtype, **SPLITS[split]), source, device)


@pytest.mark.parametrize("name", WRAPPED)
def test_a_vision_tower_is_left_out(load, wrapper, device, name):
    assert_follows_updates(load(wrapper(name), tp=2), wrapper(name), device)


@pytest.mark.parametrize("case", ENCODERS)
def test_an_encoder_embeds_with_new_weights(load, device, tmp_path, case):
    old = Reference.saved(build_model(case, "MaskedLM"), tmp_path / "old")
    new = Reference.saved(noisy(old.model), tmp_path / "new")
    model = load(old, tp=2)
    model.update_weights(on(device, new.model))
    assert model.embed([PROMPT]).tobytes() == load(new, tp=2).embed([PROMPT]).tobytes()


@pytest.mark.parametrize("given", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.covering
def test_any_float_type_is_rounded_as_loading_rounds_it(load, reference, trained, device, tmp_path, given, dtype):
    new = on(device, trained("llama-256").model).to(given)
    model = load(reference("llama-256"), tp=2, dtype=dtype)
    bits(model)
    before = model.memory()
    model.update_weights(new.state_dict())
    assert model.memory() == before
    assert bits(model) == bits(load(Reference.saved(new.float().cpu(), tmp_path), tp=2, dtype=dtype))


def shifted(tensor):
    """The same values, at an address that is no multiple of 16."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


FORMS = {
    "host": lambda tensor: tensor.cpu(),
    "parameter": torch.nn.Parameter,
    "strided": lambda tensor: tensor.t().contiguous().t(),
    "unaligned": shifted,
    "numpy": lambda tensor: tensor.cpu().numpy(),
    "fortran": lambda tensor: np.asfortranarray(tensor.cpu().numpy()),
    "big-endian": lambda tensor: tensor.cpu().numpy().astype(">f4"),
    "numpy-float64": lambda tensor: tensor.cpu().numpy().astype(np.float64),
}


@pytest.mark.parametrize("form", [*FORMS, "mixed"])
def test_tensors_and_arrays_may_have_any_layout(load, reference, trained, device, form):
    model, forms = load(reference("llama"), tp=2), [FORMS[form]] if form in FORMS else list(FORMS.values())
    tensors = file_tensors(trained("llama"), device).items()
    model.update_weights((name, forms[index % len(forms)](tensor)) for index, (name, tensor) in enumerate(tensors))
    assert bits(model) == bits(load(trained("llama"), tp=2))


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("case", ["llama-256", "gpt2", "gptj", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4"])
@pytest.mark.covering
def test_quantize_rounds_new_weights_as_it_rounds_loaded_ones(load, reference, trained, device, case, split, quantize):
    options = {"quantize": quantize, "dtype": "float16", **SPLITS[split]}
    model = load(reference(case), **options)
    old = bits(model)
    model.update_weights(on(device, trained(case).model))
    assert bits(model) == bits(load(trained(case), **options)) != old

    tensors = file_tensors(reference(case), device)
    for name in [name for name in tensors if ".layers." in name or ".h." in name]:
        model.update_weights({name: tensors.pop(name)})
    model.update_weights(tensors)
    assert bits(model) == old


def test_one_expert_of_a_large_matrix_is_updated_alone(load, device, tmp_path):
    """The matrix of all experts is several of the bands that a partial update reads back."""
    source = Reference.saved(
        wide_model("mixtral", hidden_size=512, intermediate_size=720, num_hidden_layers=1), tmp_path
    )
    model, tensors = load(source), file_tensors(source, "cpu")
    fresh = bits(model)
    experts = [name for name in tensors if ".experts." in name]
    model.update_weights({name: -tensors[name].to(device) for name in experts})
    assert bits(model) != fresh
    for name in experts:
        model.update_weights({name: tensors[name]})
    assert bits(model) == fresh


def test_saving_stores_the_new_weights(load, reference, trained, device, tmp_path):
    model = load(reference("qwen3_moe"), tp=2)
    model.update_weights(on(device, trained("qwen3_moe").model))
    model.save(tmp_path)
    assert values_of(tmp_path) == values_of(trained("qwen3_moe").folder)
    again = load(tmp_path, tp=3)
    again.update_weights(on(device, reference("qwen3_moe").model))
    assert bits(again) == bits(load(reference("qwen3_moe"), tp=3))


def test_the_prefix_cache_is_cleared(load, reference, trained, device):
    for case in ("llama", "qwen3_5"):
        model, ask = (
            load(reference(case), prefix_cache=True, reproducible=True),
            {"max_new_tokens": 3, "logprobs": True},
        )
        model.generate(PROMPT * 2, **ask)
        model.generate(PROMPT * 2, **ask)
        hits = model._engine.stats().prefix_hit_tokens
        assert hits > 0
        model.update_weights(on(device, trained(case).model))
        assert model._engine.stats().pages_cached == 0
        assert model.generate(PROMPT * 2, **ask) == load(trained(case), reproducible=True).generate(PROMPT * 2, **ask)
        assert model._engine.stats().prefix_hit_tokens == hits


@pytest.mark.parametrize("split", SPLITS)
def test_no_request_sees_half_of_an_update(load, reference, trained, device, split):
    versions = [reference("llama"), trained("llama")]
    model = load(versions[0], reproducible=True, prefix_cache=True, **SPLITS[split])
    ask = functools.partial(shardwise.Model.generate, prompt=PROMPT, max_new_tokens=20, logprobs=True)
    whole = [ask(load(version, reproducible=True)) for version in versions]
    live, done = [on(device, version.model) for version in versions], threading.Event()

    def keep_asking():
        answers = []
        while not done.is_set():
            answers.append(ask(model))
        return answers

    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for turn in range(1, 9):
                earlier = model.stream(PROMPT, max_new_tokens=20)
                model.update_weights(live[turn % 2])
                assert ask(model) == whole[turn % 2]
                assert [token for part in earlier for token in part.token_ids] == whole[1 - turn % 2].token_ids
        finally:
            done.set()
    answers = [answer for asker in askers for answer in asker.result()]
    assert {whole.index(answer) for answer in answers} == {0, 1}


def test_later_requests_wait_for_an_update_and_ctrl_c_withdraws_it(load, reference, trained):
    model = load(reference("bloom"), reproducible=True)
    old, endless = bits(model), model.stream(PROMPT, max_new_tokens=ENDLESS)
    next(endless)

    def interrupt_once_a_request_is_held_up():
        probes = []
        while model._engine.stats().waiting < 3:
            probes.append(model.stream(PROMPT, max_new_tokens=1))
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)
        return [len(list(probe)) for probe in probes]

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:
        held_up = pool.submit(interrupt_once_a_request_is_held_up)
        try:
            with pytest.raises(KeyboardInterrupt):
                model.update_weights(trained("bloom").model)
            assert set(held_up.result()) == {1}
            assert bits(model) == old
        finally:
            signal.signal(signal.SIGINT, previous)
            endless.close()


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


BAD = {
    "misspelt": (lambda t: t | {QUERY[:-1]: t[QUERY]}, InputError, f"no tensor {QUERY[:-1]}; did you mean {QUERY}"),
    "extra layer": (lambda t: t | {QUERY.replace("0", "2"): t[QUERY]}, InputError, "no tensor model.layers.2"),
    "shard": (changed(QUERY, lambda q: q[:16]), InputError, r"shape \[16, 32\] where the model has \[32, 32\]"),
    "integers": (changed(QUERY, lambda q: q.to(torch.int8)), InputError, "has type int8"),
    "meta": (changed(NORM, lambda n: n.to("meta")), InputError, "on the meta device"),
    "sparse": (changed(QUERY, lambda q: q.to_sparse()), InputError, "is sparse"),
    "list": (changed(NORM, lambda n: n.tolist()), ArgumentError, "give a PyTorch tensor or a NumPy array"),
    "twice": (lambda t: [*t.items(), (NORM, t[NORM])], InputError, "in the update twice"),
    "two spellings": (lambda t: t | {"norm.weight": -t[NORM]}, InputError, "are one weight in the loaded model"),
    "no names": (lambda t: list(t.values()), ArgumentError, "no name with a tensor"),
    "empty": (lambda _: iter(()), InputError, "has no tensors"),
    "path": (lambda _: "some/folder", ArgumentError, "give a transformers model"),
    "adapter": (lambda t: t | {"base_model.model.lm_head.lora_A.weight": t[QUERY]}, InputError, "merge_adapter"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_update_changes_nothing(load, reference, trained, device, fault):
    spoil, kind, message = BAD[fault]
    model = load(reference("llama"), prefix_cache=True)
    old, cached = bits(model), model.generate(PROMPT, max_new_tokens=1)
    with pytest.raises(kind, match=message):
        model.update_weights(spoil(file_tensors(trained("llama"), device)))
    assert model.generate(PROMPT, max_new_tokens=1) == cached
    assert model._engine.stats().prefix_hit_tokens > 0
    assert bits(model) == old


def test_a_live_model_must_be_whole(load, reference):
    with pytest.raises(InputError, match=r"source model has no lm_head\.weight"):
        load(reference("llama")).update_weights(reference("llama").model.model)


def test_a_tied_head_stays_tied(load, reference, trained, device):
    model, table = load(reference("gpt2")), trained("gpt2").model.lm_head.weight.detach().to(device)
    old = bits(model)
    with pytest.raises(InputError, match=r"wte\.weight and lm_head\.weight are one weight"):
        model.update_weights({"transformer.wte.weight": table, "lm_head.weight": -table})
    assert bits(model) == old
    model.update_weights({"lm_head.weight": table})
    new = bits(model)
    model.update_weights({"transformer.wte.weight": table, "lm_head.weight": table.clone()})
    assert bits(model) == new != old


@pytest.mark.parametrize("name", [NORM, "lm_head.weight"])
def test_quantised_tables_come_with_the_norm_that_weighs_them(load, reference, trained, name):
    model = load(reference("llama"), quantize="int4")
    old = bits(model)
    with pytest.raises(InputError, match=r"final_norm\.weight must come in one update"):
        model.update_weights({name: trained("llama").model.state_dict()[name]})
    assert bits(model) == old


def test_a_checkpoint_that_came_quantised_is_refused(load, tmp_path):
    source = wide_model("llama")
    model = load(publish(source, "fp8-block", tmp_path))
    old = bits(model)
    for change in (lambda: model.update_weights(source), lambda: model.sleep(keep_weights=False)):
        with pytest.raises(UnsupportedError, match="came quantised"):
            change()
    model.sleep()
    model.wake()
    assert bits(model) == old


def test_a_model_that_reranks_is_refused(load, tmp_path):
    config = config_of("bert")
    config.num_labels = 1
    source = Reference.saved(transformers.BertForSequenceClassification(config), tmp_path)
    save_word_tokenizer(tmp_path)
    with pytest.raises(UnsupportedError, match="a model that reranks cannot be updated"):
        load(source).update_weights(source.model)


def test_a_model_whose_update_broke_off_runs_nothing_until_it_is_repeated(load, reference, trained, tmp_path):
    model, gone = load(reference("llama"), tp=2), _core.LentMemory("a tensor", 4 * 32 * 32)
    unreadable = _core.TiledTensor(
        [_core.Tile(_core.SourceTensor("q", gone, _core.DType.float32, 0, [32, 32], [32, 1]))]
    )
    with pytest.raises(StateError, match="not lending"):
        model._engine.update_weights({"layers.0.query.weight": unreadable})
    for use in (lambda: model.generate(PROMPT), lambda: model.save(tmp_path)):
        with pytest.raises(StateError, match=r"lacks layers\.0\.query\.weight, .* an update failed"):
            use()
    model.update_weights(trained("llama").model)
    assert bits(model) == bits(load(trained("llama"), tp=2))


def test_the_source_is_not_kept(load, reference, device):
    model, source = load(reference("llama")), on(device, reference("llama").model)
    memory = weakref.ref(source.lm_head.weight.untyped_storage())
    model.update_weights(source)
    del source
    gc.collect()
    assert memory() is None


def test_work_that_pytorch_has_queued_is_waited_for(gpu, reference, trained):
    old, new = file_tensors(reference("llama"), gpu), file_tensors(trained("llama"), gpu)
    with shardwise.load(reference("llama").folder, device=gpu) as model:
        model.update_weights(new)
        expected = bits(model)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            for name, tensor in old.items():
                tensor.copy_(new[name])
        model.update_weights(old)
        assert bits(model) == expected


def test_a_compiled_model_and_its_state_dict_are_unwrapped(load, reference, trained):
    expected, compiled = bits(load(trained("llama"))), torch.compile(trained("llama").model, backend="eager")
    for source in (compiled, compiled.state_dict()):
        model = load(reference("llama"))
        model.update_weights(source)
        assert bits(model) == expected


def test_a_peft_model_is_taken_once_it_is_merged(load, reference, device, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, adapted = load(reference("llama")), peft.get_peft_model(on(device, reference("llama").model), config)
    old = bits(model)
    with pytest.raises(UnsupportedError, match="call merge_adapter"):
        model.update_weights(adapted)
    adapted.merge_adapter()
    model.update_weights(adapted)
    assert bits(model) == bits(load(Reference.saved(adapted.merge_and_unload(), tmp_path))) != old

    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(UnsupportedError, match="learns a prompt"):
        model.update_weights(peft.get_peft_model(on("cpu", reference("llama").model), prompted))


@pytest.mark.parametrize("pp", [1, 2])
def test_prediction_heads_keep_their_weights_and_change_no_token(load, device, tmp_path, pp):
    target = Mtp("deepseek_v3", tmp_path / "old", vocab_size=6).target
    new = Reference.saved(noisy(target.model), tmp_path / "new")
    ask = functools.partial(shardwise.Model.generate, prompt=[1, 2, 3] * 5, max_new_tokens=40, logprobs=True)
    with load_with(target, device=device, pp=pp, reproducible=True, speculate="mtp", drafts=2) as model:
        before = ask(model)
        assert before.drafted_tokens > 0
        model.sleep(keep_weights=False)
        model.update_weights(on(device, new.model))
        assert ask(model) == ask(load(new, reproducible=True))
        model.update_weights(file_tensors(target, device))  # They include the heads' own.
        after = ask(model)
    assert (after, after.drafted_tokens, after.accepted_tokens) == (
        before,
        before.drafted_tokens,
        before.accepted_tokens,
    )


@pytest.mark.parametrize("pp", [1, 2])
def test_processes_update_sleep_and_refuse_together(load, reference, trained, device, pp):
    old, new = reference("llama"), trained("llama")
    expected = [load(each, reproducible=True).logits(PROMPT[:9]).tobytes().hex() for each in (old, new)]
    found = reports(run_ranks(device, 2, SCRIPTS / "update.py", old.folder, new.folder, device, pp)[0])
    assert len(found) == 2
    for rank, report in enumerate(found):
        assert ["different inputs", "has shape"][rank] in report["one_bad"]
        assert "different inputs" in report["other_names"]
        assert report["other_values"].startswith(f"{ConfigError.__name__}: ranks 0 and 1 have different new weights")
        assert "is a DTensor" in report["shard"]
        assert "is asleep" in report["asleep"]
        assert report["earlier_request_kept_the_old_weights"]
        assert [report["refused"], report["updated"]] == [report["refilled"], report["woken"]] == expected


def test_the_example_trains_and_the_engine_follows(load, reference, device, tmp_path, monkeypatch):
    source = Reference.saved(reference("llama").model, tmp_path / "start")
    save_word_tokenizer(source.folder)
    monkeypatch.setattr(sys, "argv", ["rl_loop.py", str(source.folder)])
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    names = runpy.run_path(str(SCRIPTS.parents[2] / "examples/rl_loop.py"))
    with names["engine"] as engine:
        result = load(Reference.saved(names["policy"], tmp_path / "end"), reproducible=True)
        assert bits(engine) == bits(result) != bits(load(source, reproducible=True))
