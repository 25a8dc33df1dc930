"""Shards that DeepSpeed and Megatron-LM write."""

import argparse
import codecs
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import needs
from cases import FIRST_FAMILIES
from reference import TOLERANCE, error, meta_model, values_of
from shardwise.checkpoints.description import Description
from shardwise.checkpoints.folder import ModelFolder
from shardwise.errors import CheckpointError, NotFoundError
from shardwise.families import describe

SAMPLES = Path(__file__).parents[3] / "shared" / "deepspeed-checkpoints"
needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(),
    reason=needs.lacking("samples", "DeepSpeed's files are not beside the repository"),
)
DESCRIPTION = "ds_inference_config.json"


def described_values(config, description):
    family, spec = describe(config)
    return values_of((spec, Description(description).tensors(family, spec)))


@needs_samples
@pytest.mark.parametrize("sample", ["gptj/tp2", "gptj/tp2-from-meta", "bloom/tp2", "llama/tp2"])
def test_real_deepspeed_shards_give_back_every_bit(load, wrap, tmp_path, sample):
    original = (SAMPLES / sample).with_name("original")
    config = ModelFolder(original).config()
    assert described_values(config, SAMPLES / sample / DESCRIPTION) == values_of(original)
    for ranks in (1, 2, 3):
        engine = wrap(meta_model(config), ranks, dtype=torch.float32, checkpoint=str(SAMPLES / sample / DESCRIPTION))
        logits = engine(torch.arange(30, device=engine.device)[None]).logits[0]
        assert error(logits, load(original, dtype="float32").logits(list(range(30)))) < TOLERANCE

    shutil.copy(original / "config.json", shutil.copytree(SAMPLES / sample, tmp_path / "folder"))
    assert np.array_equal(load(tmp_path / "folder").logits([5, 9]), load(original).logits([5, 9]))


def kernel_layer(tensors, spec, index, rank, ranks, by_head):
    """One rank's part of a layer, as DeepSpeed's kernels hold it."""

    def part(role, kind, axis=0):
        tensor = tensors.get(f"layers.{index}.{role}.{kind}")
        return tensor if tensor is None or axis is None else tensor.chunk(ranks, axis)[rank]

    layer = {}
    for kind in ("weight", "bias"):
        if part("query", kind) is not None:
            fused = torch.stack(
                [part(r, kind).unflatten(0, (-1, spec.attentions[0].head_dim)) for r in ("query", "key", "value")],
                by_head,
            )
            layer[f"attention.attn_qkv{kind[0]}"] = fused.flatten(0, 2)
        if part("up", kind) is not None:
            layer[f"mlp.inter_{kind[0]}"] = torch.cat(
                [part(r, kind) for r in ("up", "gate") if part(r, kind) is not None]
            )
        for role, name in {"attention_out": "attention.attn_o", "down": "mlp.output_"}.items():
            layer[name + kind[0]] = part(role, kind, 1 if kind == "weight" else None)
        for role, name in {"attention_norm": "norm_", "mlp_norm": "mlp.attn_n"}.items():
            layer[name + kind[0]] = part(role, kind, None)
    return {name: tensor.t().contiguous() for name, tensor in layer.items() if tensor is not None}


def canonical(theirs):
    sizes = describe(theirs.model.config)[1].required_tensors()
    arrays = {name: np.frombuffer(data, np.float32).copy() for name, data in values_of(theirs.folder).items()}
    return {name: torch.from_numpy(array).view(sizes[name]).squeeze(1) for name, array in arrays.items()}


LAYERS = {"gpt_neox": "gpt_neox.layers.", "opt": "model.decoder.layers.", "llama": "model.layers."}


def save_as_deepspeed(theirs, folder, ranks, parts=2, change=lambda layer, index, rank: layer):
    kind, spec, tensors = theirs.model.config.model_type, describe(theirs.model.config)[1], canonical(theirs)
    prefix = LAYERS.get(kind, "transformer.h.")
    outside = {name: tensor for name, tensor in theirs.model.state_dict().items() if not name.startswith(prefix)}
    torch.save(outside if kind == "bloom" else {}, folder / "non-tp.pt")
    for rank in range(ranks):
        state = {} if kind == "bloom" else dict(outside)
        for index in range(len(spec.layers)):
            layer = change(kernel_layer(tensors, spec, index, rank, ranks, int(kind == "bloom")), index, rank)
            state |= {f"{prefix}{index}.{name}": tensor for name, tensor in layer.items()}
        for part in range(parts):
            torch.save(dict(list(state.items())[part::parts]), folder / f"tp_{rank:02}_{part:02}.pt")
    files = {"non_tp": ["non-tp.pt"], "tp": [f"tp_{r:02}_{p:02}.pt" for p in range(parts) for r in range(ranks)]}
    fields = {"type": "ds_model", "version": 1.0, "parallelization": "tp", "tp_size": ranks, "checkpoints": files}
    return fields | {"base_dir": str(folder)}


@pytest.fixture
def gptj(reference, tmp_path):
    return reference("gptj").model.config, save_as_deepspeed(reference("gptj"), tmp_path, 2)


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("case", [*(name for name in FIRST_FAMILIES if name != "llama"), "llama-ungrouped"])
def test_deepspeeds_layout_for_every_family(reference, tmp_path, case, ranks):
    description = save_as_deepspeed(reference(case), tmp_path, ranks)
    assert described_values(reference(case).model.config, description) == values_of(reference(case).folder)


@pytest.mark.parametrize("how", ["after slicing", "before slicing", "transposed"])
@pytest.mark.parametrize("case", ["gptj", "bloom", "llama-ungrouped"])
def test_deepspeeds_8_bit_shards(reference, wrap, tmp_path, case, how):
    theirs = reference(case)
    config, spec = theirs.model.config, describe(theirs.model.config)[1]
    wholes = [kernel_layer(canonical(theirs), spec, index, 0, 1, int(case == "bloom")) for index in range(2)]

    def quantize(matrix, whole):
        rows = matrix if how == "transposed" else matrix.t().contiguous()
        own = scales = rows.abs().amax(1) / 128
        if how == "before slicing":
            scales = whole.abs().amax(0) / 128
            own = own if len(scales) > len(own) else scales
        codes = (rows / own[:, None]).round().clamp(-128, 127).to(torch.int8)
        values = (codes * own[:, None]).half().float()
        weight = torch.nn.Parameter(codes, requires_grad=False)
        weight.scale = torch.cat([scales, torch.full((2 * len(scales),), 9.0)]).view(-1, 3)
        return values if how == "transposed" else values.t(), [weight, weight.scale]

    def saved(folder, form):
        def change(layer, index, _):
            return {n: quantize(t, wholes[index][n])[form] if t.ndim == 2 else t for n, t in layer.items()}

        (tmp_path / folder).mkdir()
        return save_as_deepspeed(theirs, tmp_path / folder, 2, change=change)

    descriptions = saved("bytes", 1), saved("floats", 0)
    assert described_values(config, descriptions[0]) == described_values(config, descriptions[1])
    engines = [wrap(meta_model(config), 3, dtype=torch.int8, checkpoint=each) for each in descriptions]
    assert torch.equal(*(engine(torch.arange(20, device=engine.device)[None]).logits for engine in engines))


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen2", "qwen3"])
def test_what_autotp_saves(reference, tmp_path, case):
    theirs = reference(case)
    for rank in range(2):
        state = theirs.model.state_dict()
        for name in state:
            if name.endswith(("proj.weight", "proj.bias", "lm_head.weight")):
                state[name] = (
                    state[name].chunk(2, int(any(w in name for w in ("o_proj", "down", "head"))))[rank].clone()
                )
        torch.save(state, tmp_path / f"tp_0{rank}_00.pt")
    files = {"non_tp": [], "tp": ["tp_00_00.pt", "tp_01_00.pt"]}
    description = {"type": "ds_model", "parallelization": "tp", "checkpoints": files, "base_dir": tmp_path}
    assert described_values(theirs.model.config, description) == values_of(theirs.folder)


def test_descriptions_as_people_and_old_releases_write_them(reference, tmp_path):
    theirs = reference("bloom")
    (tmp_path / "saved").mkdir()
    fields = save_as_deepspeed(theirs, tmp_path / "saved", 2, parts=1)
    folder, shards = (tmp_path / "saved").rename(tmp_path / "moved"), fields["checkpoints"]["tp"]
    for changes in [
        {"type": "BLOOM"},
        {"type": "DS_Model", "checkpoints": {"non-tp": ["non-tp.pt"], "tp": shards}},
        {"checkpoints": ["non-tp.pt", "non-tp.pt", *shards], "mp_size": 2, "tp_size": 1},
    ]:
        text = json.dumps(fields | changes, indent=1).replace("\n", "\r\n")
        (folder / DESCRIPTION).write_bytes(codecs.BOM_UTF8 + text.encode())
        assert described_values(theirs.model.config, folder / DESCRIPTION) == values_of(theirs.folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files: files.pop(), r"one is missing after tp_00_01\.pt"),
        (lambda files: files.pop(1), r"lists tp_00_01\.pt where a file of rank 1"),
        (lambda files: files.reverse(), "missing or out of order"),
        (lambda files: files.append("./tp_00_00.pt"), r"lists tp_00_00\.pt 2 times"),
        (lambda files: files.append("../tp_00_00.pt"), "outside the model's folder"),
        (lambda files: files.clear(), "at least one file"),
        (lambda files: files.append(7), "a list of files"),
        (lambda files: [files.pop(), files.pop()], r"there is no tensor .*tp_00_00\.pt"),
    ],
)
def test_a_wrong_list_of_shards(gptj, change, message):
    config, description = gptj
    change(description["checkpoints"]["tp"])
    with pytest.raises(CheckpointError, match=message):
        described_values(config, description)


@pytest.mark.parametrize(
    "changes", [{"type": "onnx"}, {"tp_size": 0}, {"tp_size": "2"}, {"parallelization": "dp"}, {"base_dir": 5}], ids=str
)
def test_a_wrong_field_is_named(gptj, changes):
    with pytest.raises(CheckpointError, match=f"has {next(iter(changes))}="):
        described_values(gptj[0], gptj[1] | changes)


def test_shards_that_do_not_make_the_model(gptj, tmp_path):
    config, description = gptj
    for changes, message in [
        ({"n_inner": 256}, "do not make the"),
        ({"n_layer": 1}, "more than the config's 1 layers"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            described_values(type(config).from_dict(config.to_dict() | changes), description)
    (tmp_path / "tp_01_01.pt").unlink()
    with pytest.raises(NotFoundError, match=r"tp_01_01\.pt"):
        described_values(config, description)


def megatron_layer(block, version, rank, ranks):
    heads, width = block.attn.num_heads, block.attn.head_dim
    order = {0: (0, 1, 2), 1.0: (1, 2, 0)}.get(version, (1, 0, 2))  # Of projection, head and element.
    attention = "self_attention" if version > 2 else "attention"
    layer = {}
    for kind in ("weight", "bias"):
        fused = getattr(block.attn.c_attn, kind).t().unflatten(0, (3, heads, width)).chunk(ranks, 1)[rank]
        layer[f"{attention}.query_key_value.{kind}"] = fused.movedim(order, (0, 1, 2)).flatten(0, 2)
        layer[f"mlp.dense_h_to_4h.{kind}"] = getattr(block.mlp.c_fc, kind).t().chunk(ranks)[rank]
        layer[f"input_layernorm.{kind}"] = getattr(block.ln_1, kind)
        layer[f"post_attention_layernorm.{kind}"] = getattr(block.ln_2, kind)
    for name, module in {f"{attention}.dense": block.attn.c_proj, "mlp.dense_4h_to_h": block.mlp.c_proj}.items():
        layer |= {f"{name}.weight": module.weight.t().chunk(ranks, 1)[rank], f"{name}.bias": module.bias}
    return {name: tensor.detach().contiguous().clone() for name, tensor in layer.items()}


def save_as_megatron(model, folder, version, ranks, stages=1):
    body, paths = model.transformer, []
    padded = torch.nn.functional.pad(body.wte.weight.detach(), (0, 0, 0, 256 - len(body.wte.weight)), value=7)
    for rank, stage in np.ndindex(ranks, stages):
        layers = {
            f"layers.{index}.{name}": tensor
            for index, block in enumerate(body.h if stages == 1 else [body.h[stage]])
            for name, tensor in megatron_layer(block, version, rank, ranks).items()
        }
        language_model = {"encoder" if version > 2 else "transformer": layers}
        if stage == 0:
            tables = {"word_embeddings": padded.chunk(ranks)[rank].clone(), "position_embeddings": body.wpe.weight}
            language_model["embedding"] = {name: {"weight": table} for name, table in tables.items()}
        if stage == stages - 1:
            layers |= body.ln_f.state_dict(prefix="final_layernorm.")
        content = {"model": {"language_model": language_model}, "args": argparse.Namespace(num_attention_heads=4)}
        content |= {"np_rng_state": np.random.RandomState(0).get_state(), "checkpoint_version": version}
        paths.append(folder / (f"mp_rank_{rank:02}" + f"_{stage:03}" * (stages > 1)) / "model_optim_rng.pt")
        paths[-1].parent.mkdir()
        torch.save(content, paths[-1])
    return {"type": "Megatron", "version": None, "checkpoints": list(map(str, paths))}


@pytest.mark.parametrize(("version", "ranks", "stages"), [(0, 1, 1), (0, 2, 1), (1.0, 2, 1), (2.0, 4, 1), (3.0, 2, 2)])
def test_megatron(wrap, reference, tmp_path, version, ranks, stages):
    theirs = reference("gpt2")
    description = save_as_megatron(theirs.model, tmp_path, version, ranks, stages)
    assert described_values(theirs.model.config, description) == values_of(theirs.folder)
    assert described_values(theirs.model.config, description | {"version": 1 + (version == 1)}) != values_of(
        theirs.folder
    )
    engine = wrap(meta_model(theirs.model.config), 3, checkpoint=description)
    assert (
        error(engine(**theirs.batch([9], device=engine.device)).logits, theirs.model(**theirs.batch([9])).logits)
        < TOLERANCE
    )


def test_megatron_files_that_do_not_make_the_model(reference, tmp_path):
    config = reference("gpt2").model.config
    description = save_as_megatron(reference("gpt2").model, tmp_path, 3.0, 2, 2)
    files = description["checkpoints"]
    for listed, message in [
        (files[:3], "a shard is missing"),
        (files[:2], "do not make"),
        (files[::2], "hold 1 layers"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            described_values(config, description | {"checkpoints": listed})
    with pytest.raises(CheckpointError, match="trained with 4 attention heads"):
        described_values(type(config).from_dict(config.to_dict() | {"n_head": 2}), description)
