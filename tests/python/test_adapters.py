"""LoRA adapters are merged as they load. The reference is PEFT's own forward pass, with nothing merged."""

import copy
import json
import shutil
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import shardwise
from adapters import configure, train
from processes import run
from reference import (
    TOLERANCE,
    Reference,
    assert_matches,
    build_model,
    error,
    meta_model,
    save_word_tokenizer,
    values_of,
)
from shardwise.checkpoints.folder import ModelFolder
from shardwise.cli import app
from shardwise.errors import CheckpointError, ConfigError, NotFoundError, SaveError
from shardwise.loading import shard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ALL = {"target_modules": "all-linear"}
ADAPTERS = {
    "every_projection": ("llama-cut_groups", ALL),
    "patterns": ("llama", ALL | {"rank_pattern": {"q_proj": 7}, "alpha_pattern": {r"layers\.1\..*": 2}}),
    "rslora": ("llama", {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["v_proj"]}),
    "conv1d": ("gpt2", ALL | {"bias": "all"}),
    "fused_by_head": ("bloom", ALL | {"lora_bias": True, "bias": "lora_only"}),
    "fused_in_quarters": ("codegen", ALL),
    "fused_gate": ("phi3", ALL),
    "latent_expansion": (
        "deepseek_v3",
        {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]},
    ),
    "delta_net_and_gated_queries": ("qwen3_5", ALL),
    "fused_by_key_head": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "shared_expert_gate"]}),
    "mamba": ("nemotron_h-biased", {"target_modules": ["in_proj", "up_proj"], "lora_bias": True}),
    "short_convolution": ("lfm2", ALL),
    "shared_by_layers": ("gemma4", {"target_modules": ["embed_tokens_per_layer", "per_layer_model_projection"]}),
    "table_of_a_tied_head": ("gemma3_text", {"target_modules": ["embed_tokens"]}),
    "tied_head": ("gpt2", {"target_modules": ["lm_head", "wpe"]}),
    "copied_head": ("gpt2", {"modules_to_save": ["lm_head", "ln_f"]}),
    "copied_table": ("llama-biased", {"modules_to_save": ["embed_tokens"]}),
    "copies_kept_tied": ("llama-biased", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "factors_kept_tied": ("llama-biased", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.fixture(scope="module")
def tuned(reference, tmp_path_factory):
    return train(reference("llama-biased"), tmp_path_factory.mktemp("tuned"), **ALL, modules_to_save=["lm_head"])


@pytest.fixture
def copied(tuned, tmp_path):
    return shutil.copytree(tuned.folder, tmp_path / "adapter")


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_the_logits_of_peft(load, reference, tmp_path, name):
    case, options = ADAPTERS[name]
    theirs = train(reference(case), tmp_path, **options)
    prompt = theirs.prompt(20)
    assert error(reference(case).logits(prompt), theirs.logits(prompt)) > 100 * TOLERANCE
    assert error(load(theirs, tp=3).logits(prompt), theirs.logits(prompt)) < TOLERANCE


def test_a_pickled_adapter_beside_its_base_weights(load, reference, tmp_path):
    theirs = train(reference("gptj"), shutil.copytree(reference("gptj").folder, tmp_path / "both"), safe=False)
    configure(theirs.folder, base_model_name_or_path=str(tmp_path / "gone"))
    assert_matches(load(theirs, tp=2), theirs)


def test_an_adapter_of_single_experts(load, reference, tmp_path):
    base, generator = reference("mixtral"), torch.Generator().manual_seed(0)
    weights, module = load_file(base.folder / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.3.w3"
    left, right = torch.randn(88, 2, generator=generator), torch.randn(2, 32, generator=generator)
    folder = shutil.copytree(base.folder, tmp_path / "adapter")
    peft.LoraConfig(r=2, lora_alpha=1, target_modules=["w3"]).save_pretrained(folder)
    factors = {f"base_model.model.{module}.lora_{name}.weight": factor for name, factor in (("B", left), ("A", right))}
    save_file(factors, folder / "adapter_model.safetensors")
    found = np.frombuffer(values_of(folder)["layers.1.experts.3.up.weight"], np.float32).reshape(88, 32)
    assert error(found, weights[f"{module}.weight"] + left @ right / 2) < 1e-6


@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", None), ("float32", "int4")])
def test_the_merged_bits_do_not_depend_on_the_ranks(load, tuned, tmp_path, dtype, quantize):
    shard(ModelFolder(tuned.folder), tmp_path / "merged", 1, "float32")
    shard(ModelFolder(tmp_path / "merged"), tmp_path / "rounded", 1, dtype, quantize)
    for ranks in (1, 3):
        load(tuned, tp=ranks, dtype=dtype, quantize=quantize).save(tmp_path / str(ranks))
        assert values_of(tmp_path / str(ranks)) == values_of(tmp_path / "rounded")


def test_a_saved_model_has_the_adapters_tokenizer_and_needs_no_adapter(load, tuned, copied, tmp_path):
    save_word_tokenizer(copied)
    script = "import sys; sys.modules['torch'] = None; from shardwise.cli import main; main()"
    run([sys.executable, "-c", script, "shard", copied, tmp_path / "out", "--tp", 2])
    shutil.rmtree(copied)
    model = load(tmp_path / "out", tp=2)
    assert_matches(model, tuned)
    assert np.array_equal(model.logits("DeepSpeed is"), model.logits([1, 2]))


def test_a_pre_sharded_base_takes_an_adapter_unless_it_is_quantised(load, reference, tuned, copied, tmp_path):
    configure(copied, base_model_name_or_path=str(tmp_path / "base"))
    shard(ModelFolder(reference("llama-biased").folder), tmp_path / "base", 2, None)
    assert_matches(load(copied, tp=3), tuned)
    shard(ModelFolder(tmp_path / "base"), tmp_path / "base", 2, None, "int8")
    with pytest.raises(CheckpointError, match="cannot be merged into the quantised weights"):
        load(copied)


def test_merged_weights_are_not_saved_where_they_would_be_merged_again(copied):
    with pytest.raises(SaveError, match=r"has an adapter_config\.json"):
        shard(ModelFolder(copied), copied, 1, None)


@pytest.mark.parametrize("inject", [True, False])
def test_checkpoint_may_be_an_adapter(wrap, reference, tuned, inject):
    empty = meta_model(reference("llama-biased").model.config)
    engine = wrap(empty, 1 + inject, checkpoint=tuned.folder, replace_with_kernel_inject=inject)
    prompt = tuned.prompt(20)
    assert error(engine(torch.tensor([prompt], device=engine.device)).logits[0], tuned.logits(prompt)) < TOLERANCE


@pytest.mark.parametrize(("case", "target"), [("bert", "query"), ("llama-biased", "q_proj")])
def test_a_classifiers_adapter_keeps_its_head_when_sharded(wrap, tmp_path, case, target):
    base = Reference.saved(build_model(case, "SequenceClassification"), tmp_path / "base")
    theirs = train(base, tmp_path / "adapter", task_type="SEQ_CLS", target_modules=[target])
    shard(ModelFolder(theirs.folder), tmp_path / "sharded", 2, None)
    prompt = base.prompt(9)
    for checkpoint in (theirs.folder, tmp_path / "sharded"):
        engine = wrap(type(base.model)(copy.deepcopy(base.model.config)).eval(), checkpoint=checkpoint)
        assert error(engine(torch.tensor([prompt], device=engine.device)).logits[0], theirs.logits(prompt)) < TOLERANCE


def test_plan_counts_the_head_that_an_adapter_unties(tuned):
    result = CliRunner().invoke(app, ["plan", str(tuned.folder), "--device", "cpu", "--json"])
    with shardwise.load(tuned.folder, device="cpu") as model:
        assert json.loads(result.stdout)["ranks"][0]["weights"] == model.memory()[0].weights


@pytest.mark.parametrize("beside", [False, True])
def test_verify_compares_with_the_adapted_model(reference, copied, beside):
    if beside:
        shutil.copytree(reference("llama-biased").folder, copied, dirs_exist_ok=True)
    result = CliRunner().invoke(app, ["verify", str(copied), "--device", "cpu", "--new-tokens", "2", "--json"])
    assert json.loads(result.stdout)["passed"]


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"use_dora": True}, ConfigError, "use_dora=True"),
        ({"peft_type": "IA3"}, ConfigError, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, ConfigError, "init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [4]}, ConfigError, "alora_invocation_tokens"),
        ({"from_a_newer_peft": 1}, ConfigError, "from_a_newer_peft=1"),
        ({"r": 4}, ConfigError, "a rank of 4, and its tensors have 3"),
        ({"lora_alpha": "5"}, ConfigError, "lora_alpha='5'"),
        ({"alpha_pattern": {"(": 1}}, ConfigError, "alpha_pattern"),
        ({"base_model_name_or_path": None}, NotFoundError, "names no base model"),
        ({"base_model_name_or_path": "/gone/base"}, NotFoundError, "base_model_name_or_path '/gone/base' is no folder"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(copied, fields, kind, message):
    configure(copied, **fields)
    with pytest.raises(kind, match=message):
        shardwise.load(copied, device="cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.0.mlp.up_proj.lora_A.weight": None}, "only one of the factors of model.layers.0.mlp.up_proj"),
        ({"model.layers.0.mlp.up_proj.lora_A.weight": (3, 31)}, "product is not the 88 x 32"),
        ({"model.layers.2.mlp.up_proj.bias": (88,)}, "changes model.layers.2.mlp.up_proj.bias"),
        ({"extra.lora_A.weight": (3, 32), "extra.lora_B.weight": (2, 3)}, "changes extra.weight"),
        ({"lm_head.weight": (133, 32)}, "resize_token_embeddings"),
    ],
)
def test_an_adapter_of_another_model_is_refused(copied, changes, message):
    tensors = load_file(copied / "adapter_model.safetensors")
    tensors |= {f"base_model.model.{name}": shape and torch.ones(shape) for name, shape in changes.items()}
    save_file({name: t for name, t in tensors.items() if t is not None}, copied / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        shardwise.load(copied, device="cpu")
