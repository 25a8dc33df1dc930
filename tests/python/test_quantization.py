"""8-bit and 4-bit weights. The reference is transformers on the values that they stand for."""

import copy
import functools
import json
import re

import numpy as np
import pytest
import safetensors
import torch

import shardwise
from cases import FAMILIES, RECENT, SHAPES
from reference import (
    Reference,
    assert_matches,
    decode_error,
    error,
    load_with,
    meta_model,
    quantized_tensors,
    values_of,
)
from shardwise import _core, loading
from shardwise.bench.shapes import SHAPES as REAL_SHAPES
from shardwise.checkpoints.folder import ModelFolder, make_config
from shardwise.families import describe
from shardwise.verify.rounded_inputs import RoundedInputs
from test_plan import plan
from test_reproducible import outcome

both = pytest.mark.parametrize("quantize", ["int8", "int4"])
all_three = pytest.mark.parametrize("quantize", ["int8", "int4", "fp8"])
KERNELS = {"cpu": ("SHARDWISE_CPU_KERNELS", _core.cpu_kernel_sets())}
KERNELS["cuda:0"] = ("SHARDWISE_GPU_KERNELS", ["sm_60", "sm_70", "sm_80", "sm_89", "sm_90"])


def each_kernel_set(monkeypatch, device):
    variable, names = KERNELS[device]
    for name in names:
        monkeypatch.setenv(variable, name)
        yield name


def matrices(source, quantize=None):
    spec, tensors = quantized_tensors(source.folder, quantize)
    sizes = spec.required_tensors()
    return {
        name: np.frombuffer(data, np.float32).reshape(sizes[name]) for name, data in values_of((spec, tensors)).items()
    }


def test_8_bit_values_are_within_half_a_step(reference):
    exact, rounded = (matrices(reference("llama-256"), quantize) for quantize in (None, "int8"))
    for name in ("layers.1.down.weight", "layers.0.attention_out.weight"):
        blocks, misses = exact[name].reshape(-1, 64), (rounded[name] - exact[name]).reshape(-1, 64)
        step = np.abs(blocks).max(axis=1) / 127 * (1 + 2**-7)  # A scale has 8 bits, and is rounded up.
        assert (np.abs(misses).max(axis=1) <= step / 2).all()
        assert np.abs(misses).mean() > step.mean() / 5
    assert np.array_equal(rounded["final_norm.weight"], exact["final_norm.weight"])


def test_4_bit_values_are_closer_than_plain_rounding(reference):
    exact, rounded = (matrices(reference("llama-256"), q)["layers.1.up.weight"].reshape(-1, 32) for q in (None, "int4"))
    step = np.take_along_axis(exact, np.abs(exact).argmax(axis=1)[:, None], axis=1) / -8
    plain = np.rint(exact / step).clip(-8, 7) * step
    assert np.square(rounded - exact).mean() < 0.92 * np.square(plain - exact).mean()
    assert max(len(set(group)) for group in rounded[:500]) == 16


@pytest.mark.parametrize("case", ["llama-256", "llama-wide_mlp"])
def test_fp8_values_are_pytorchs_rounding_of_each_group(reference, tmp_path, case):
    model = copy.deepcopy(reference(case).model)
    weight = model.model.layers[0].mlp.down_proj.weight.data
    weight *= 2.0 ** -(torch.arange(weight.shape[1]) % 21)  # Down to the subnormal codes, and below.
    weight[3] = 0
    ours = matrices(Reference.saved(model, tmp_path), "fp8")["layers.0.down.weight"]
    for first in range(0, weight.shape[1], 128):
        group = weight[:, first : first + 128]
        scale = group.abs().amax(1, keepdim=True) / 448
        expected = (group / scale).nan_to_num().to(torch.float8_e4m3fn).float() * scale
        assert np.array_equal(ours[:, first : first + 128], expected.numpy())


def test_the_head_spares_the_inputs_that_its_norm_makes_large(reference, tmp_path):
    model = copy.deepcopy(reference("llama-256").model)
    model.model.norm.weight.data[70] = 17
    exact, rounded = (matrices(Reference.saved(model, tmp_path), q)["head.weight"] for q in (None, "int8"))
    misses = np.sqrt(np.square(rounded - exact).mean(axis=0))
    assert misses[70] < np.median(misses) / 2.5


@pytest.mark.parametrize(("quantize", "most"), [("int8", 8.5), ("int4", 4.6), ("fp8", 8.5)])
@pytest.mark.parametrize("shape", [name for name in REAL_SHAPES if not name.endswith("-small")])
def test_bits_for_each_weight(shape, quantize, most):
    spec = describe(make_config(*REAL_SHAPES[shape]))[1]
    spec.quantization, fewer = _core.WeightFormat[quantize], spec.copy()
    fewer.quantization, fewer.layers = spec.quantization, spec.layers[1:]
    # Every rank holds projections down, and the mixers of streams.
    setup = _core.Setup(1 if spec.latent_attentions or spec.streams.count > 1 else 4, _core.DType.float16, True, 1)
    whole, less = (sum(use.weights for use in _core.estimate_memory(each, setup)) for each in (spec, fewer))
    counts = {name: a * b for name, (a, b) in spec.required_tensors().items() if name.startswith("layers.0.")}
    dense = sum(counts.pop(name) for name in list(counts) if re.search(r"key_up|value_up|_streams_|index_", name))
    assert 8 * (whole - less - 2 * dense) / sum(counts.values()) <= most


@pytest.mark.parametrize(("quantize", "ranks"), [("int8", 1), ("int8", 3), ("int4", 2), ("int4", 4)])
@pytest.mark.parametrize("case", [*FAMILIES, *SHAPES])
@pytest.mark.covering("case quantize")
def test_every_family_and_shape(reference, load, case, quantize, ranks):
    theirs = reference(case).quantized(quantize)
    assert_matches(load(theirs, tp=ranks, quantize=quantize), theirs)


@pytest.mark.parametrize(("quantize", "ranks"), [("int8", 1), ("int8", 3), ("int4", 2), ("int4", 4), ("fp8", 3)])
@pytest.mark.parametrize("case", [*RECENT, "gemma4-everything", "nemotron_h-latent", "nemotron_h-biased"])
@pytest.mark.covering
def test_every_recent_family(reference, load, tmp_path, case, quantize, ranks):
    theirs, model = reference(case).quantized(quantize), load(reference(case), tp=ranks, quantize=quantize)
    assert_matches(model, theirs)
    model.save(tmp_path)
    assert_matches(load(tmp_path, tp=5 - ranks), theirs)


def miss_of_first_rows(expected, logits):
    return np.abs(logits - expected[: len(logits)]).max() / np.abs(expected).max()


def bounds_in_16_bits(narrow, quantize, device, prompt, miss):
    """Twice transformers' error, by the value of `reproducible`. Without it, the CPU rounds its inputs to bytes."""
    plain = 2 * miss(narrow.logits(prompt))
    if device != "cpu" or quantize is None:
        return {False: plain}
    # `narrow.logits` would multiply by widened copies of the weights, which RoundedInputs does not recognise.
    with RoundedInputs(narrow.model, quantized_tensors(narrow.folder, quantize)[0], "int8"), torch.no_grad():
        rounded = narrow.model(torch.tensor([prompt])).logits[0].float().numpy()
    return {True: plain, False: 2 * miss(rounded)}


@both
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", ["bloom-head_80", "gptj-head_256", "llama-wide_mlp"])
@pytest.mark.covering("case quantize", "dtype quantize")
def test_every_kernel_at_every_row_count(reference, monkeypatch, device, case, dtype, quantize):
    exact, narrow = reference(case).quantized(quantize), reference(case).quantized(quantize, dtype)
    prompt = exact.prompt(256)
    expected = exact.logits(prompt)
    miss = functools.partial(miss_of_first_rows, expected)
    bounds = {False: 1e-4} if dtype == "float32" else bounds_in_16_bits(narrow, quantize, device, prompt, miss)
    for kernels in each_kernel_set(monkeypatch, device):
        for flag, bound in bounds.items():
            with load_with(exact, device=device, tp=2, dtype=dtype, quantize=quantize, reproducible=flag) as model:
                for rows in (1, 2, 3, 4, 5, 9, 16, 19, 33, 90, 256):
                    assert miss(model.logits(prompt[:rows])) < bound, (kernels, flag, rows)


@both
def test_scales_too_small_for_float16_keep_their_precision(reference, monkeypatch, device, tmp_path, quantize):
    model = copy.deepcopy(reference("llama-256").model)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 2**-12
        layer.self_attn.o_proj.weight.data *= 2**12
    source = Reference.saved(model, tmp_path)
    exact, narrow = source.quantized(quantize), source.quantized(quantize, "float16")
    prompt = exact.prompt(100)
    expected = exact.logits(prompt)
    miss = functools.partial(miss_of_first_rows, expected)
    bounds = bounds_in_16_bits(narrow, quantize, device, prompt, miss)
    for kernels in each_kernel_set(monkeypatch, device):
        for flag, bound in bounds.items():
            with load_with(exact, device=device, dtype="float16", quantize=quantize, reproducible=flag) as ours:
                for rows in (4, 100):
                    assert miss(ours.logits(prompt[:rows])) < bound, (kernels, flag, rows)


@pytest.mark.parametrize("rows", [1, 100])
def test_a_few_huge_inputs_of_the_head_do_not_drown_the_others(reference, monkeypatch, tmp_path, rows):
    """As in GPT-2. The layers add nothing here, so only the head could round."""
    model = copy.deepcopy(reference("llama-256").model)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model.model.norm.weight.data[::32] *= 100
    model.lm_head.weight.data[:, ::32] = 0
    source = Reference.saved(model, tmp_path)
    prompt, narrow = source.prompt(rows), source.quantized("int8", "float16")
    expected = source.quantized("int8").logits(prompt)
    for kernels in each_kernel_set(monkeypatch, "cpu"):
        with load_with(source, device="cpu", dtype="float16", quantize="int8") as ours:
            # Inputs of 16 bits leave the others 8 here, and bytes would leave none.
            assert error(ours.logits(prompt), expected) < error(narrow.logits(prompt), expected) + 2**-7, kernels


def test_a_matrix_that_is_expanded_in_parts(reference, gpu):
    theirs = reference("llama-parts").quantized("int4")
    with load_with(theirs, device=gpu, quantize="int4") as model:
        assert decode_error(model, theirs, [theirs.prompt(20)], 2) < 1e-4


@both
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("case", "ranks"), [("bloom-head_80", 3), ("gptj-12_heads", 5), ("llama-cut_groups", 8)])
@pytest.mark.covering("case quantize", "dtype quantize")
def test_reproducible_where_cuts_go_through_groups(reference, monkeypatch, device, case, ranks, dtype, quantize):
    source, fixed = reference(case), {"device": device, "reproducible": True, "dtype": dtype, "quantize": quantize}
    prompt, crowd = source.prompt(150), [source.prompt(3, seed) for seed in range(11)]
    for kernels in each_kernel_set(monkeypatch, device):
        with load_with(source, threads=1, **fixed) as model:
            alone = outcome(model, prompt)
        with load_with(source, tp=ranks, threads=3 * ranks, max_batched_tokens=40, **fixed) as model:
            assert outcome(model, prompt, crowd, 4) == alone, kernels


@all_three
@pytest.mark.parametrize("case", ["gpt2-5_heads", "bloom-6_heads", "gptj-12_heads", "llama-cut_groups", "opt-bare"])
def test_saving_and_resharding_keep_the_values(reference, load, tmp_path, case, quantize):
    source = reference(case)
    expected = values_of(quantized_tensors(source.folder, quantize))
    model = load(source, tp=3, quantize=quantize, dtype="float32")
    model.save(tmp_path / "saved")
    loading.shard(ModelFolder(source.folder), tmp_path / "written", 4, None, quantize)
    loading.shard(ModelFolder(tmp_path / "saved"), tmp_path / "again", 2, None)
    loading.shard(ModelFolder(tmp_path / "again"), tmp_path / "thrice", 1, None, quantize)
    for name in ("saved", "written", "again", "thrice"):
        assert values_of(tmp_path / name) == expected
    assert load(tmp_path / "again", tp=3).logits(range(20)).tobytes() == model.logits(range(20)).tobytes()


@pytest.mark.parametrize(("quantize", "block_bytes"), [("int8", 66), ("int4", 36)])
def test_files_are_as_documented(reference, tmp_path, quantize, block_bytes):
    source, name = reference("llama-256"), "layers.2.down.weight"
    loading.shard(ModelFolder(source.folder), tmp_path, 1, "bfloat16", quantize)
    assert json.loads((tmp_path / "shardwise.json").read_text())["spec"]["blocks"][1]["mlp"]["down_format"] == quantize
    with safetensors.safe_open(next(tmp_path.glob("rank-*")), "np") as file:
        blocks = file.get_tensor(name)
    assert blocks.shape == (256, 12, block_bytes)
    bits = int(quantize[3])
    halves = blocks[..., : 8 * bits].copy().view("<i2").reshape(256, 12, -1, 1, 2)
    codes = halves << np.int16(range(16 - bits, -1, -bits))[:, None] >> (16 - bits)
    scales = (blocks[..., 8 * bits :].copy().view("<u2").astype(np.uint32) << 16).view(np.float32)
    values = codes.reshape(*scales.shape, -1) * scales[..., None]
    assert np.array_equal(values.reshape(256, -1), matrices(source, quantize)[name])
    with shardwise.load(tmp_path, device="cpu") as model:
        model.save(tmp_path)
    assert json.loads((tmp_path / "shardwise.json").read_text())["dtype"] == "bfloat16"


@all_three
def test_plan_agrees_with_memory(reference, load, device, tmp_path, quantize):
    source = reference("gptj-12_heads")
    model = load(source, tp=3, quantize=quantize)
    model.save(tmp_path)
    for arguments in ((source.folder, "--quantize", quantize), (tmp_path,)):
        planned = plan(*arguments, "--device", device, "--tp", 3)
        assert planned["quantize"] == quantize
        assert [use["weights"] for use in planned["ranks"]] == [use.weights for use in model.memory()]


@pytest.mark.parametrize("options", [{"tp": 1, "replace_with_kernel_inject": False}, {"tp": 2}])
@pytest.mark.parametrize("case", ["gpt2", "llama-256"])
def test_init_inference_with_int8(reference, load, wrap, tmp_path, case, options):
    source = reference(case)
    engine = wrap(source, dtype=torch.int8, save_mp_checkpoint_path=tmp_path, **options)
    ids = torch.tensor([source.prompt(30)], device=engine.device)
    expected = load(source, tp=options["tp"], dtype="float16", quantize="int8").logits(ids[0])
    assert torch.equal(engine(ids).logits[0].half().cpu(), torch.from_numpy(expected).half())
    table = torch.tensor(matrices(source, "int8")["tokens.weight"])
    assert torch.equal(engine.module.get_input_embeddings()(ids).cpu(), table[ids.cpu()].half())
    with pytest.raises(shardwise.Error, match="int8 weights, which need the engine"):
        wrap(meta_model(source.model.config), 1, replace_with_kernel_inject=False, checkpoint=str(tmp_path))
    body = wrap(copy.deepcopy(source.model.base_model), dtype=torch.int8, **options)
    assert torch.equal(body(ids)[0], engine(ids, output_hidden_states=True).hidden_states[-1])
    again = wrap(meta_model(source.model.config), options["tp"], dtype=torch.half, checkpoint=str(tmp_path))
    assert torch.equal(again(ids).logits, engine(ids).logits)


@pytest.mark.parametrize("tp", [1, 3])
def test_init_inference_with_fp8(reference, wrap, tmp_path, tp):
    """Codes and scales are each made from the tensor that the model lends."""
    source = reference("gptj-12_heads")
    engine = wrap(source, tp, quantize="fp8", save_mp_checkpoint_path=tmp_path)
    assert values_of(tmp_path) == values_of(quantized_tensors(source.folder, "fp8"))
    ids = torch.tensor([source.prompt(30)], device=engine.device)
    assert error(engine(ids).logits[0], source.quantized("fp8").logits(source.prompt(30))) < 1e-4


@pytest.mark.parametrize("case", ["bloom-head_80", "gpt2-5_heads", "llama-wide_mlp", "falcon"])
def test_fp8_where_cuts_go_through_groups(reference, load, case):
    theirs = reference(case).quantized("fp8")
    assert_matches(load(theirs, tp=3, quantize="fp8"), theirs)


@all_three
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_spoilt_weight_is_not_rounded_away(reference, load, tmp_path, quantize, value):
    model = copy.deepcopy(reference("llama").model)
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] = value
    with pytest.raises(shardwise.Error, match="NaN"):
        load(Reference.saved(model, tmp_path), quantize=quantize, dtype="bfloat16").generate([1], max_new_tokens=1)


def test_advice_names_quantisation(tmp_path):
    make_config(*REAL_SHAPES["llama-3-8b"]).save_pretrained(tmp_path)
    for memory, advice in (("10GB", "or int8 weights ("), ("1.2GB", "or int8 weights and tp=")):
        assert advice in plan(tmp_path, "--memory", memory, "--dtype", "float16", "--length", 64)["verdict"]


def test_refusals(reference, tmp_path):
    folder = reference("llama").folder
    for value in ("int2", 8, True, "", ["int8"]):
        with pytest.raises(shardwise.Error, match=r'quantize=.* use "int8", "int4" or "fp8"'):
            shardwise.load(folder, device="cpu", quantize=value)
    loading.shard(ModelFolder(folder), tmp_path, 1, None, "int4")
    with pytest.raises(shardwise.Error, match=r"holds int4 weights, which cannot become int8"):
        shardwise.load(tmp_path, device="cpu", quantize="int8")
