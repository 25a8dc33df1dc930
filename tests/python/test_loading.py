"""Checkpoints as they come, damaged ones, and what each rank holds."""

import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cases
import shardwise
from reference import Reference, assert_matches, build_model, save_word_tokenizer
from shardwise.checkpoints.views import unused_tensors
from shardwise.errors import CheckpointError, ConfigError, NotFoundError
from shardwise.families import describe


@pytest.fixture
def folder(reference, tmp_path):
    """A copy of the tiny GPT-2, to be tampered with."""
    return Path(shutil.copytree(reference("gpt2").folder, tmp_path / "a model's földer"))


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors) or tensors, folder / "model.safetensors")


def test_weights_in_many_files(load, reference, tmp_path):
    reference("llama").model.save_pretrained(tmp_path, max_shard_size="12KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_matches(load(tmp_path, tp=3), reference("llama"))


def test_names_without_the_base_prefix(load, reference, folder):
    rewrite(folder, lambda tensors: {name.removeprefix("transformer."): value for name, value in tensors.items()})
    assert_matches(load(folder, tp=2), reference("gpt2"))


def test_tied_weights_stored_only_as_the_head(load, reference, folder):
    rewrite(folder, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("transformer.wte.weight")}))
    assert_matches(load(folder, tp=2), reference("gpt2"))


def test_a_head_that_differs_from_the_table_is_not_tied(load, folder):
    rewrite(folder, lambda tensors: tensors.update({"lm_head.weight": -tensors["transformer.wte.weight"]}))
    model = load(folder)
    untied = build_model("gpt2")
    untied.lm_head.weight = torch.nn.Parameter(-untied.transformer.wte.weight.data)
    assert_matches(model, Reference(untied, folder))


def test_json_files_with_a_byte_order_mark(load, reference, folder):
    save_word_tokenizer(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_matches(load(folder), reference("gpt2"))


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", ["gpt2", "bloom"])
def test_a_16_bit_checkpoint_keeps_its_type_or_is_widened(load, tmp_path, case, stored):
    model = build_model(case).to(stored)
    model.save_pretrained(tmp_path)
    widened = load(tmp_path, dtype=torch.float32, tp=3)
    assert_matches(widened, Reference(model.float(), tmp_path))
    assert load(tmp_path, tp=3).memory()[0].weights < 0.6 * widened.memory()[0].weights


def test_weights_fall_with_ranks_and_type(load, reference):
    llama = reference("llama-256")
    model_bytes = sum(parameter.nbytes for parameter in llama.model.parameters())
    (whole,) = load(llama).memory()
    assert model_bytes <= whole.weights < 1.01 * model_bytes
    assert all(rank.weights < 0.51 * whole.weights for rank in load(llama, tp=2).memory())
    assert all(rank.weights < 0.26 * whole.weights for rank in load(llama, tp=2, dtype="float16").memory())


def test_a_tied_head_is_stored_once_and_split(load, reference):
    gpt2 = reference("gpt2-vocabulary")
    table_bytes = gpt2.model.lm_head.weight.nbytes
    assert [round(4 * rank.weights / table_bytes) for rank in load(gpt2, tp=4).memory()] == [1] * 4


def test_ranks_read_only_their_slices(reference):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    source = reference("gptj-head_256").folder
    shardwise.load(source, device="cpu").close()  # Imports read files too.
    before = bytes_read()
    shardwise.load(source, device="cpu", tp=2).close()
    assert bytes_read() - before == pytest.approx((source / "model.safetensors").stat().st_size, rel=0.02)


def test_the_cache_grows_with_use(load, reference):
    model = load(reference("opt-2048"))
    assert model.memory()[0].kv_cache == 0
    model.generate([2], max_new_tokens=10)
    page = model.memory()[0].kv_cache
    model.generate([2], max_new_tokens=200)
    assert model.memory()[0].kv_cache == 4 * page > 0


def test_a_missing_tensor_is_named(folder):
    rewrite(folder, lambda tensors: {n: v for n, v in tensors.items() if not n.endswith("h.1.mlp.c_fc.bias")})
    with pytest.raises(CheckpointError, match=r"no tensor h\.1\.mlp\.c_fc\.bias"):
        shardwise.load(folder)


def test_a_misshapen_tensor_is_named(folder):
    rewrite(folder, lambda tensors: tensors.update({"transformer.h.0.mlp.c_fc.weight": torch.zeros(128, 32)}))
    with pytest.raises(
        CheckpointError, match=r"h\.0\.mlp\.c_fc\.weight .* \[128, 32\] where the config needs \[32, 128\]"
    ):
        shardwise.load(folder)


def test_a_tensor_of_another_type_is_named(folder):
    rewrite(folder, lambda tensors: tensors.update({"transformer.ln_f.bias": torch.zeros(32, dtype=torch.int8)}))
    with pytest.raises(CheckpointError, match=r"ln_f\.bias .* type I8"):
        shardwise.load(folder)


def configure(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def test_tensors_that_transformers_leaves_out_are_left_out(load, folder):
    rewrite(folder, lambda tensors: tensors.update({"lm_head.bias": torch.arange(131.0)}))
    configure(folder, n_layer=1)
    assert_matches(load(folder), Reference(transformers.AutoModelForCausalLM.from_pretrained(folder), folder))


@pytest.mark.parametrize("case", [*cases.FAMILIES, *cases.SHAPES])
def test_every_tensor_that_transformers_has_is_used(reference, case):
    state = reference(case).model.state_dict()
    family, spec = describe(reference(case).model.config)
    stored = {name: types.SimpleNamespace(name=name) for name in state}
    assert unused_tensors(family, spec, stored) == {}


def test_a_model_with_code_of_its_own_loads_only_if_every_weight_is_used(load, reference, folder):
    configure(folder, auto_map={"AutoModelForCausalLM": "modeling_gated.GatedModel"})
    rewrite(folder, lambda tensors: tensors.update({"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}))
    assert_matches(load(folder), reference("gpt2"))
    rewrite(folder, lambda tensors: tensors.update({"transformer.h.0.attn.gate": torch.ones(4)}))
    with pytest.raises(CheckpointError, match=r"h\.0\.attn\.gate.*auto_map"):
        load(folder)


def test_two_spellings_of_a_name_must_agree(folder):
    rewrite(folder, lambda tensors: tensors.update({"ln_f.bias": -tensors["transformer.ln_f.bias"]}))
    with pytest.raises(CheckpointError, match=r"ln_f\.bias.*stand for the same weight"):
        shardwise.load(folder)


def test_the_config_may_name_the_file_of_weights(load, reference, folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    rewrite(folder, lambda tensors: {name: -value for name, value in tensors.items()})
    configure(folder, transformers_weights="tuned.safetensors")
    assert_matches(load(folder), reference("gpt2"))


def test_a_subfolder_an_automatic_type_and_a_size_in_words(load, reference, folder):
    model = load(folder.parent, subfolder=folder.name, dtype="auto", kv_cache_bytes="1 MiB")
    assert_matches(model, reference("gpt2"))
    with pytest.raises(ConfigError, match="kv_cache_bytes=1500 is less than one page"):
        load(folder, kv_cache_bytes="1.5kB")


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"),
    [
        ("model.safetensors", lambda data: data[:-10], CheckpointError, r"model\.safetensors.*truncated"),
        ("model.safetensors", lambda data: b"", CheckpointError, r"model\.safetensors"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], CheckpointError, "header claims"),
        (
            "model.safetensors",
            lambda data: data.replace(b"[32]", b"[33]", 1),
            CheckpointError,
            r"shape \[33\]",
        ),
        ("model.safetensors", None, NotFoundError, r"no model\.safetensors"),
        ("config.json", None, NotFoundError, r"no config\.json"),
        ("config.json", lambda data: data[:-5], CheckpointError, r"config\.json"),
        (
            "config.json",
            lambda data: data.replace(b'"gpt2"', b'"mamba"'),
            ConfigError,
            "'mamba' is not supported.*llama",
        ),
        ("config.json", lambda data: data.replace(b'"n_head": 4', b'"n_head": "4"'), ConfigError, "n_head"),
    ],
)
def test_damaged_folders(folder, name, change, kind, message):
    if change:
        (folder / name).write_bytes(change((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    with pytest.raises(kind, match=message):
        shardwise.load(folder)


def test_an_index_cannot_lead_out_of_the_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../outside.safetensors"}}))
    with pytest.raises(CheckpointError, match="outside the model's folder"):
        shardwise.load(folder)


def test_threads_may_be_the_first_to_load(folder):
    script = """if True:
        import sys, shardwise, concurrent.futures
        for model in concurrent.futures.ThreadPoolExecutor(4).map(shardwise.load, sys.argv[1:]):
            print(model.logits([1]).shape)"""
    assert subprocess.check_output([sys.executable, "-c", script, *[folder] * 4], text=True) == "(1, 131)\n" * 4


def test_a_path_that_is_no_folder(folder):
    with pytest.raises(NotFoundError, match="is no folder"):
        shardwise.load(folder / "absent")
    with pytest.raises(NotFoundError, match="is a file"):
        shardwise.load(folder / "config.json")
