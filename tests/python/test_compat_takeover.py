"""What init_inference does to the model that it is given."""

import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
import transformers

import shardwise
from cases import FIRST_FAMILIES
from reference import TOLERANCE, error, meta_model
from shardwise.compat.live import LiveWeights

CAST_ONLY = {"tp": 1, "replace_with_kernel_inject": False}
IDS = torch.tensor([[130, 5, 9, 7]])


@pytest.mark.parametrize("case", [*FIRST_FAMILIES, "gemma2", "mixtral"])
@pytest.mark.parametrize(("loaded", "asked"), [("float32", torch.half), ("float16", torch.half), ("bfloat16", None)])
@pytest.mark.covering("case loaded")
def test_asking_for_nothing_changes_no_bit(wrap, reference, device, case, loaded, asked):
    theirs = reference(case).in_type(loaded, "cpu").model
    engine = wrap(copy.deepcopy(theirs), dtype=asked, **CAST_ONLY)
    theirs = (theirs.half() if loaded == "float32" else theirs).to(device)
    assert type(engine.module) is type(theirs)
    for ours, original in zip(engine.module.state_dict().values(), theirs.state_dict().values(), strict=True):
        assert (ours.dtype, ours.device) == (original.dtype, original.device)
        assert torch.equal(ours, original)
    inputs = reference(case).batch([200], device=device)
    assert torch.equal(engine(**inputs).logits, theirs(**inputs).logits)


@pytest.mark.parametrize("start", ["cpu", "device"])
def test_weights_are_freed_one_by_one(wrap, reference, device, monkeypatch, start):
    model = copy.deepcopy(reference("gpt_neo").model).to(device if start == "device" else "cpu")
    originals = [weakref.ref(tensor) for tensor in (*model.parameters(), *model.buffers())]
    alive, lend = [], LiveWeights.lend

    def watched(*args, **kwargs):
        lend(*args, **kwargs)
        alive.append(sum(original() is not None for original in originals))

    monkeypatch.setattr(LiveWeights, "lend", watched)
    gc.disable()
    try:
        engine = wrap(model, dtype=torch.half)
    finally:
        gc.enable()
    assert all(0 < before - after <= 3 for before, after in itertools.pairwise(alive))
    assert not any(original() is not None for original in originals)
    assert (engine.dtype, engine.device) == (model.dtype, model.device) == (torch.half, torch.device(device))


@pytest.mark.whole_gpu
@pytest.mark.parametrize("in_one_segment", [False, True])
def test_a_model_may_fill_the_gpu(gpu, in_one_segment):
    config = transformers.GPT2Config(n_layer=4, n_embd=2048, n_head=16, vocab_size=150_000)  # A table of 1.2 GB.
    torch.cuda.empty_cache()
    if in_one_segment:
        torch.empty(3 << 30, dtype=torch.uint8, device=gpu)  # As from_pretrained does for a device_map.
    with torch.device(gpu):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    expected = model(IDS.to(gpu)).logits.detach().cpu()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 512_000_000, dtype=torch.uint8, device=gpu)
    engine = shardwise.init_inference(model, kernel_inject=True)
    del ballast
    torch.cuda.empty_cache()
    assert error(engine(IDS.to(gpu)).logits, expected) < TOLERANCE
    engine.destroy()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_live_model_gives_the_bits_of_its_files(wrap, load, reference, dtype):
    live = wrap(reference("gpt2"), dtype=dtype)(IDS).logits[0]
    from_files = load(reference("gpt2"), tp=2, dtype=dtype).logits(IDS[0])
    assert torch.equal(live.cpu(), torch.from_numpy(from_files).to(live.dtype))


def test_odd_parameters(wrap, reference):
    model = copy.deepcopy(reference("gpt2").model).double()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.T.flip(0).contiguous().T)  # Untied, and strided.
    expected = model(IDS).logits
    assert error(wrap(model, dtype=torch.float)(IDS).logits, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 5}, "more than the model's 4 attention heads"),
        ({"min_out_tokens": 257}, "min_out_tokens=257 passes"),
        ({"timeout": 0}, "timeout=0 is out of range"),
        ({"checkpoint": "absent.json"}, "absent.json"),
        ({"injection_policy": {object: ("attn.c_proj", "attn.o")}}, "names 'attn.o'"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(wrap, reference, options, message):
    model = copy.deepcopy(reference("gpt2").model)
    with pytest.raises(shardwise.Error, match=message):
        wrap(model, dtype=torch.half, **options)
    assert type(model) is transformers.GPT2LMHeadModel
    assert torch.equal(model(IDS).logits, reference("gpt2").model(IDS).logits)


def test_a_hand_over_that_breaks_off_leaves_no_half_model(wrap, reference, monkeypatch):
    model, lend = copy.deepcopy(reference("gpt2").model), LiveWeights.lend

    def interrupted(self, names, **kwargs):
        if "layers.1.up.weight" in names:
            raise KeyboardInterrupt
        lend(self, names, **kwargs)

    monkeypatch.setattr(LiveWeights, "lend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        wrap(model)
    with pytest.raises(shardwise.Error, match="load the model again"):
        model(IDS)


def test_what_the_engine_cannot_do_is_refused_by_name(wrap, reference, tmp_path):
    engine = wrap(reference("gpt2"))
    model = engine.module
    for message, action in [
        ("cast to torch.float16", engine.half),
        ("cast to torch.bfloat16", lambda: model.to(torch.bfloat16)),
        ("move from .* to meta", lambda: model.to("meta")),
        ("state_dict", engine.state_dict),
        ("state_dict", model.transformer.h[0].state_dict),
        ("load_state_dict", lambda: model.load_state_dict({})),
        ("save_pretrained", lambda: engine.save_pretrained(tmp_path)),
        ("copying or pickling", lambda: copy.deepcopy(model)),
        ("copying or pickling", lambda: pickle.dumps(model)),
        ("resize_token_embeddings", lambda: model.resize_token_embeddings(200)),
        ("calling lm_head by itself", lambda: model.lm_head(torch.zeros(32))),
        ("no backward pass", lambda: engine(IDS, labels=IDS).loss.backward()),
        ("no backward pass", lambda: engine(IDS).logits.mul_(2).sum().backward()),
        ("holds this model's weights already", lambda: wrap(engine)),
    ]:
        with pytest.raises(shardwise.Error, match=message):
            action()
    assert not list(tmp_path.iterdir())
    assert engine.to(engine.device, torch.float32).float().eval() is engine
    assert error(engine(IDS).logits, reference("gpt2").model(IDS).logits) < TOLERANCE
    engine.destroy()
    with pytest.raises(shardwise.Error, match="closed"):
        engine(IDS)


@pytest.mark.parametrize("options", [{}, CAST_ONLY], ids=["engine", "cast"])
def test_a_meta_model_needs_a_checkpoint(wrap, reference, options):
    with pytest.raises(ValueError, match=r"meta device.*pass checkpoint="):
        wrap(meta_model(reference("gpt2").model.config), **options)
    assert (torch.empty(0).device.type, torch.get_default_dtype()) == ("cpu", torch.float32)


def test_a_model_without_kernels(wrap):
    config = transformers.SeedOssConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4, vocab_size=131
    )
    with pytest.warns(UserWarning, match="only cast and moved"):
        assert wrap(transformers.SeedOssModel(config), tp=1, dtype="bf16").dtype == torch.bfloat16


def test_loading_prints_one_line(wrap, reference, capsys):
    wrap(reference("gpt2"), dtype=torch.half)
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    assert "gpt2 in float16, 2 ranks on" in err
