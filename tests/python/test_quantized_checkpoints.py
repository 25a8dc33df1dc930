"""Checkpoints that are published quantised. The reference is transformers on their expanded weights."""

import copy
import functools
import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwise
from cases import FAMILIES, RECENT
from publishers import FORMS, compress, publish, require_library, save_tensors, wide_model
from reference import TOLERANCE, Reference, assert_matches, error, meta_model, values_of
from shardwise import _core, devices, loading
from shardwise.checkpoints.folder import ModelFolder
from shardwise.compat.equivalence.verdict import examine
from shardwise.verify.reference import trace_reference
from test_plan import plan
from test_verify import verify
from towers import build_wrapper

# Three and four ranks cut both output projections inside groups of 128.
LLAMA = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 384, "num_hidden_layers": 1}
DENSE_FORMS = [name for name in FORMS if name != "mxfp4"]
ANY_WIDTH = ["fp8-block", "ct-int4-channel", "modelopt-nvfp4", "awq-32", "gptq-32"]
STACKED = ["gemma4-experts", "gpt_oss", "llama4"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def make(form, case="llama"):
        model = wide_model(case, **LLAMA if case == "llama" else {})
        return publish(model, form, tmp_path_factory.mktemp(f"{case}-{form}"))

    return make


def formats_of(folder):
    opened = ModelFolder(folder)
    family, spec = opened.describe(_core.WeightFormat.dense)
    opened.tensors(family, spec)
    return {name: held.name for name, (held, _) in spec.quantized_tensors().items() if name.endswith(".weight")}


def assert_same_values(folder, source):
    """The library divides by NVFP4's factor, and a zero point takes the last bits of a float32 scale."""
    ours, theirs = values_of(folder), values_of(source.folder.with_name("expanded"))
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(*(np.frombuffer(v[name], np.float32) for v in (ours, theirs)), 2**-19, err_msg=name)


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_codes_are_repacked_and_keep_their_values(published, tmp_path, form):
    source = published(form)
    assert formats_of(source.folder)["layers.0.down.weight"] == FORMS[form].held_as
    assert ("head.weight" in formats_of(source.folder)) == FORMS[form].takes_head
    assert_same_values(source.folder, source)
    loading.shard(ModelFolder(source.folder), tmp_path, 3, None)
    assert formats_of(tmp_path) == formats_of(source.folder)
    assert_same_values(tmp_path, source)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("form", DENSE_FORMS)
@pytest.mark.covering
def test_every_form_gives_the_librarys_logits(published, load, device, tmp_path, form, ranks):
    source = published(form)
    model = load(source, tp=ranks)
    assert_matches(model, source)
    configs = shutil.copytree(source.folder, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    for folder in [source.folder] + [configs] * (form != "ct-int4-32"):  # Its scales are not of the config's type.
        planned = plan(folder, "--device", device, "--tp", ranks)
        assert [use["weights"] for use in planned["ranks"]] == [use.weights for use in model.memory()]
        assert planned["quantize"] == FORMS[form].held_as.removeprefix("affine_")
    model.save(tmp_path / "saved")
    assert_same_values(tmp_path / "saved", source)
    assert_matches(load(tmp_path / "saved", tp=5 - ranks), source)


def family_cases():
    """Forms and rank counts take turns. GPT-2's transposed modules are published only in layouts of their own."""
    cases = [*(case for case in FAMILIES if case not in ("llama", "gpt2")), *RECENT, "nemotron_h-latent"]
    turns = [(case, ANY_WIDTH[index % 5], 1 + index % 4) for index, case in enumerate(cases)]
    stacked = [(case, form, 3) for case in STACKED for form in ("fp8-block", "modelopt-nvfp4", "awq-32")]
    fused = [(case, form, 2) for case in ("deepseek_v3", "qwen3_next") for form in ("fp8-block", "awq-32")]
    others = [("gpt2", "gptq-32", 2), ("llama4", "modelopt-fp8", 2), ("mixtral", "fp8-tensor", 4)]
    others += [("gpt_oss", "mxfp4", ranks) for ranks in (1, 3)] + [("opt-projected_wide", "ct-int8", 2)]
    return list(dict.fromkeys(turns + stacked + fused + others))


@pytest.mark.parametrize(("case", "form", "ranks"), family_cases())
def test_every_family(published, load, tmp_path, case, form, ranks):
    source = published(form, case)
    assert len(formats_of(source.folder)) >= 6
    loading.shard(ModelFolder(source.folder), tmp_path, ranks, None)
    assert_same_values(tmp_path, source)
    assert_matches(load(source, tp=ranks), source, length=20, steps=2)


def test_gpt_oss_has_only_its_experts_quantised(published):
    held = formats_of(published("mxfp4", "gpt_oss").folder)
    assert {name.split(".")[-2] for name in held if ".experts." in name} == {"gate", "up", "down"}
    assert all(".experts." in name and kind == "mxfp4" for name, kind in held.items())


def test_deepseek_v4_has_experts_in_fp4_beside_fp8(load, tmp_path):
    """Its files call both kinds of scale `scale`, and hold them as powers of two."""
    require_library()
    model, dense = wide_model("deepseek_v4", hidden_size=256, o_lora_rank=128), tmp_path / "expanded"
    model.save_pretrained(dense)
    tensors = {name: tensor.clone() for name, tensor in load_file(dense / "model.safetensors").items()}
    matrices = {name.removesuffix(".weight"): t for name, t in tensors.items() if re.search(r"\.w(\d|q_.|o_.)\.", name)}
    model.config.save_pretrained(tmp_path)
    parts, values = compress({name: t for name, t in matrices.items() if ".experts." in name}, FORMS["mxfp4"], tmp_path)
    files = {name: (own["weight_packed"].view(torch.int8), own["weight_scale"]) for name, own in parts.items()}
    for name in sorted(matrices.keys() - parts.keys()):
        rows, columns = matrices[name].shape
        exponents = torch.randint(117, 121, (-(-rows // 128), -(-columns // 128)), generator=torch.manual_seed(rows))
        scales = torch.exp2(exponents - 127).repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        codes = (matrices[name] / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        files[name], values[name] = (codes, exponents.byte()), codes.float() * scales
    save_tensors(tensors | {f"{name}.weight": expanded for name, expanded in values.items()}, dense)
    for name, (codes, scales) in files.items():
        tensors |= {f"{name}.weight": codes, f"{name}.scale": scales.view(torch.float8_e8m0fnu)}
    save_tensors(tensors, tmp_path)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config = json.loads((dense / "config.json").read_text()) | {"expert_dtype": "fp4", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert {"mxfp4", "fp8"} <= set(formats_of(tmp_path).values())
    source = Reference(type(model).from_pretrained(dense, attn_implementation="eager").eval(), tmp_path)
    assert_matches(load(source, tp=2), source, length=20, steps=2)


@pytest.mark.parametrize("form", ["awq", "gptq"])
def test_a_transposed_matrix_of_several_patches(load, tmp_path, form):
    sizes = {"hidden_size": 640, "num_attention_heads": 10, "intermediate_size": 4224, "num_hidden_layers": 1}
    source = publish(wide_model("llama", **sizes), form, tmp_path)
    load(source, threads=3).save(tmp_path / "saved")
    assert_same_values(tmp_path / "saved", source)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("form", ["fp8-block", "awq", "modelopt-nvfp4", "ct-mxfp4"])
@pytest.mark.covering
def test_verify_passes_in_16_bits(published, device, form, dtype):
    verdict = verify(published(form), "--device", device, "--dtype", dtype, "--tp", 2, "--new-tokens", 4)
    assert verdict["passed"]
    assert verdict["quantize"] == FORMS[form].held_as.removeprefix("affine_")


def logits_with_fp8_inputs(source, only=""):
    folder = ModelFolder(source.folder)
    family, spec = folder.describe(_core.WeightFormat.dense)
    tensors = folder.tensors(family, spec)
    spec.formats = {key: held for key, held in spec.formats.items() if only in key}
    return trace_reference(folder, spec, tensors, "float32", [1, 2, 3], inputs="fp8").logits


@pytest.mark.parametrize("form", ["ct-fp8-tensor", "fp8-block"])
def test_verify_rounds_the_inputs_that_a_checkpoint_declares_as_fp8(published, form):
    def rounded(_, inputs):
        scale = (inputs[0].abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        return (inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale

    theirs = copy.deepcopy(published(form))
    for name, module in theirs.model.named_modules():
        if name.endswith("_proj") and FORMS[form].scheme["input_activations"]:
            module.register_forward_pre_hook(rounded)
    assert error(logits_with_fp8_inputs(theirs), theirs.logits([1, 2, 3])) < TOLERANCE


@pytest.mark.parametrize("case", STACKED)
def test_verify_rounds_the_inputs_of_stacked_experts(published, case):
    source = published("fp8-block", case)
    assert error(logits_with_fp8_inputs(source, ".experts."), source.logits([1, 2, 3])) > 10 * TOLERANCE


@pytest.mark.parametrize("form", ["fp8-block", "awq", "ct-nvfp4"])
def test_the_bits_do_not_depend_on_the_ranks(published, load, form):
    source = published(form)
    one, three = (load(source, tp=tp, reproducible=True, dtype="float16").logits(source.prompt(40)) for tp in (1, 3))
    assert one.tobytes() == three.tobytes()


def test_pipeline_stages(published, load):
    source = published("awq-32", "mixtral")
    assert_matches(load(source, tp=2, pp=2), source, length=20, steps=2)


@pytest.mark.parametrize(("form", "listed"), [("awq", False), ("modelopt-mixed", False), ("fp8-block", True)])
def test_a_meta_model_takes_it_as_its_checkpoint(published, wrap, tmp_path, form, listed):
    source = published(form)
    checkpoint = str(source.folder / "model.safetensors" if listed else source.folder)
    config = transformers.AutoConfig.from_pretrained(source.folder)
    engine = wrap(meta_model(config), checkpoint=checkpoint, save_mp_checkpoint_path=tmp_path)
    prompt = source.prompt(30)
    assert error(engine(torch.tensor([prompt], device=engine.device)).logits[0], source.logits(prompt)) < TOLERANCE
    assert formats_of(tmp_path) == formats_of(source.folder)
    with pytest.raises(shardwise.Error, match="weights, which need the engine"):
        wrap(meta_model(config), 1, replace_with_kernel_inject=False, checkpoint=checkpoint)


def test_a_model_that_transformers_holds_quantised_stays_in_pytorch(published):
    verdict = examine(transformers.AutoModelForCausalLM.from_pretrained(published("ct-int8").folder))
    assert "pass checkpoint=" in verdict.reason


@pytest.mark.parametrize(("name", "nested"), [("kimi_k25", True), ("qwen3_vl_moe", False)])
def test_a_model_with_a_vision_tower(load, tmp_path, name, nested):
    source = publish(build_wrapper(name), "fp8-block", tmp_path)
    config = json.loads((source.folder / "config.json").read_text())
    if nested:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (source.folder / "config.json").write_text(json.dumps(config))
    prompt = [token % 100 for token in source.prompt(30)]
    assert error(load(source, tp=2).logits(prompt), source.logits(prompt)) < TOLERANCE


def edited(source, folder, change=lambda tensors: None, **settings):
    shutil.copytree(source.folder, folder, dirs_exist_ok=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_tensors(tensors, folder)
    if settings:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config))
    return folder


UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


def test_a_pickle(published, tmp_path):
    folder = edited(published("gptq"), tmp_path)
    torch.save(
        {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}, folder / "pytorch_model.bin"
    )
    assert_same_values(folder, published("gptq"))  # The two sets are compared.
    (folder / "model.safetensors").unlink()
    assert_same_values(folder, published("gptq"))


def test_scales_of_the_cache_go_unused_and_unmentioned(published, tmp_path, caplog):
    scales = {f"model.layers.0.self_attn.{kind}_proj.{kind}_scale": torch.tensor(2.0) for kind in "kv"}
    source = published("modelopt-fp8")
    assert_same_values(edited(source, tmp_path, lambda tensors: tensors.update(scales)), source)
    assert not caplog.records


def test_scales_as_exponents(published, tmp_path):
    exponents = torch.arange(110, 119, dtype=torch.uint8).view(3, 3)
    for name, scales in {"bytes": exponents, "floats": 2.0 ** (exponents.float() - 127)}.items():
        replace = functools.partial(dict.update, **{f"{UP}.weight_scale_inv": scales})
        edited(published("fp8-block"), tmp_path / name, replace, scale_fmt="ue8m0")
        loading.shard(ModelFolder(tmp_path / name), tmp_path / f"{name}-saved", 2, None)
    assert values_of(tmp_path / "bytes-saved") == values_of(tmp_path / "floats")


def test_gptq_may_give_modules_schemes_of_their_own(published, tmp_path):
    wide = {n: t for n, t in load_file(published("gptq-8").folder / "model.safetensors").items() if DOWN in n}
    dynamic = {r"+:.*\.down_proj": {"bits": 8, "group_size": -1, "sym": False}}
    folder = edited(published("gptq"), tmp_path, lambda tensors: tensors.update(wide), dynamic=dynamic)
    for name, form in (("layers.0.down.weight", "gptq-8"), ("layers.0.up.weight", "gptq")):
        assert values_of(folder)[name] == values_of(published(form).folder)[name]


@pytest.mark.parametrize("case", STACKED)
@pytest.mark.parametrize(
    ("form", "part", "shape"),
    [("fp8-tensor", "_scale_inv", (-1, 2, 1)), ("modelopt-nvfp4", "_weight_scale_2", (-1, 2))],
)
def test_stacked_gates_and_up_projections_may_have_a_scale_each(published, tmp_path, case, form, part, shape):
    def double_up(tensors):
        for name in [name for name in tensors if name.endswith(f"gate_up_proj{part}")]:
            tensors[name] = torch.stack([tensors[name], 2 * tensors[name]], dim=1).view(shape)

    source = published(form, case)
    ours, theirs = values_of(edited(source, tmp_path, double_up)), values_of(source.folder)
    factors = {name: 2 if ".experts." in name and name.endswith(".up.weight") else 1 for name in theirs}
    assert 2 in factors.values()
    for name, factor in factors.items():
        assert ours[name] == (factor * np.frombuffer(theirs[name], np.float32)).tobytes(), name


def set_byte(name, value):
    return lambda tensors: tensors[name].view(-1).view(torch.uint8).__setitem__(-1, value)


def replaced(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


def unquantised(module):
    def change(tensors):
        for name in [name for name in tensors if name.startswith(module)]:
            del tensors[name]
        tensors[f"{module}.weight"] = torch.zeros(384, 384)

    return change


@pytest.mark.parametrize(
    ("form", "change", "settings", "message"),
    [
        ("fp8-block", set_byte(f"{UP}.weight", 0xFF), {}, "up_proj.weight .* stands for NaN"),
        ("fp8-block", set_byte(f"{DOWN}.weight", 0x7F), {}, "down_proj.weight .* stands for NaN"),
        ("fp8-block", replaced(f"{UP}.weight_scale_inv", lambda t: t / 0), {}, "weight_scale_inv .* no scale"),
        ("fp8-block", lambda t: t.pop(f"{UP}.weight_scale_inv"), {}, "no tensor .*up_proj.weight_scale_inv"),
        ("fp8-block", replaced(f"{UP}.weight", torch.Tensor.bfloat16), {}, "weight_scale_inv .* would not apply"),
        ("fp8-block", replaced(f"{UP}.weight", lambda t: t.view(torch.float8_e5m2)), {}, "has type F8_E5M2"),
        ("fp8-block", replaced(f"{UP}.weight_scale_inv", torch.Tensor.byte), {}, "weight_scale_inv .* has type U8"),
        ("fp8-block", None, {"weight_block_size": [64, 128]}, r"has shape \[.*where the config needs"),
        ("fp8-block", None, {"weight_block_size": None}, r"weight_scale_inv .* needs \[1, 1\]"),
        ("fp8-block", unquantised(UP), {}, "gate.weight is fp8 .*up.weight is unquantised"),
        ("modelopt-nvfp4", set_byte(f"{UP}.weight_scale", 0x88), {}, "up_proj.weight_scale .* no scale"),
        ("modelopt-nvfp4", set_byte(f"{UP}.weight_scale", 0x7F), {}, "up_proj.weight_scale .* no scale"),
        ("modelopt-nvfp4", replaced(f"{UP}.pre_quant_scale", lambda _: torch.ones(384)), {}, "pre_quant_scale"),
        ("ct-nvfp4", replaced(f"{UP}.weight_global_scale", torch.zeros_like), {}, "weight_global_scale .* is 0"),
        ("ct-mxfp4", set_byte(f"{UP}.weight_scale", 0xFF), {}, "up_proj.weight_scale .* no scale"),
        ("ct-int4-96", replaced(f"{UP}.weight_shape", lambda t: t - 1), {}, r"weight_shape .* says \[383, 383\]"),
        ("ct-int4-96", lambda t: t.pop(f"{UP}.weight_zero_point"), {}, "no tensor .*weight_zero_point"),
        (
            "ct-int4-96",
            replaced(f"{UP}.weight_g_idx", lambda _: torch.arange(384) % 4),
            {},
            "weight_g_idx .* act-order",
        ),
        ("gptq", replaced(f"{UP}.g_idx", lambda t: t.flip(0)), {}, "g_idx .* act-order"),
        ("gptq", None, {"checkpoint_format": "gptq_v2"}, "qzeros .* says that they are symmetric"),
        ("gptq", None, {"bits": 8}, "qweight .* has shape"),
        ("gptq", None, {"quant_method": "awq", "checkpoint_format": None}, "qweight .* has shape"),
        ("awq", None, {"group_size": 64}, "qzeros .* has shape"),
        ("awq", None, {"quant_method": "fp8"}, r"no tensor .*_proj.weight, which the config's fp8 scheme needs"),
        ("awq", replaced("model.layers.0.mlp.act.scales", lambda _: torch.ones(384)), {}, "act.scales .* not apply"),
    ],
)
def test_a_tensor_that_disagrees_with_its_config_is_refused(published, tmp_path, form, change, settings, message):
    folder = edited(published(form), tmp_path, change or (lambda _: None), **settings)
    with pytest.raises(shardwise.Error, match=message) as refusal:
        shardwise.load(folder, device="cpu", tp=2)
    assert "\n" not in str(refusal.value)


def test_the_plan_of_a_folder_counts_what_its_config_does_not_list_as_skipped(published, tmp_path):
    folder = edited(published("modelopt-nvfp4"), tmp_path, unquantised(DOWN))
    (rank,) = plan(folder, "--device", "cpu")["ranks"]
    assert rank["weights"] == shardwise.load(folder, device="cpu").memory()[0].weights
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert (
        plan(folder, "--device", "cpu")["ranks"] == plan(published("modelopt-nvfp4").folder, "--device", "cpu")["ranks"]
    )


def test_codes_without_their_config_are_refused(published, tmp_path):
    (edited(published("modelopt-fp8"), tmp_path) / "hf_quant_config.json").unlink()
    with pytest.raises(shardwise.Error, match=r"has type F8_E4M3; .* the config that says how these are quantised"):
        shardwise.load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("form", "case", "part"),
    [("gptq", "llama", "qweight"), ("ct-nvfp4", "llama", "packed"), ("mxfp4", "gpt_oss", "blocks")],
)
def test_packed_codes_without_their_config_are_refused_by_its_key(published, tmp_path, form, case, part):
    source = published(form, case)
    shutil.copy(source.folder.with_name("expanded") / "config.json", edited(source, tmp_path))
    with pytest.raises(shardwise.Error, match=f"{part} .* has no quantization_config"):
        shardwise.load(tmp_path, device="cpu")


def test_codes_are_never_quantised_again(published, tmp_path):
    folder = published("awq").folder
    assert ModelFolder(folder).describe(devices.parse_quantization("int4"))[1].formats
    loading.shard(ModelFolder(folder), tmp_path, 1, None, "int4")
    for each in (folder, tmp_path):
        with pytest.raises(shardwise.Error, match="holds int4 weights, which cannot become fp8"):
            shardwise.load(each, device="cpu", quantize="fp8")


def test_an_adapter_is_not_merged_into_codes(published, tmp_path):
    fields = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(published("awq").folder)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(fields))
    with pytest.raises(shardwise.Error, match="cannot be merged into the quantised weights"):
        shardwise.load(tmp_path, device="cpu")
