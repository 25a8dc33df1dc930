"""Where a vision tower's weights come from, and when it is held."""

import copy
import os
import shutil
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapters import train
from image_models import IDS, SEEING, Seeing, bits, chat, decode_chats, photo, worst_error
from processes import run
from reference import TOLERANCE, error
from shardwise import loading
from shardwise.checkpoints.folder import ModelFolder
from shardwise.errors import CheckpointError, InputError, OutOfMemoryError, StateError, UnsupportedError
from shardwise.vision import Reading
from shardwise.vision.kinds import KINDS
from shardwise.vision.pictures import Picture
from shardwise.vision.tower import Processor, Tower
from shardwise.vision.weights import TowerWeights
from test_plan import plan
from test_weight_updates import noisy

pytest_plugins = ["image_fixtures"]
pytestmark = pytest.mark.usefixtures("exact_convolutions")

PHOTO = photo(40, 24)
CHATS = [chat(PHOTO, "What is it? " * 8)]
ONE = {"messages": CHATS[0], "max_new_tokens": 1}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
QWEN_4 = {"qwen4": {"intermediate_size": 8}, "qwen4_moe": _EXPERTS, "qwen4_exp": _EXPERTS}


def results(model):
    return bits(decode_chats(model, CHATS, 2))


def edited(source, folder, change):
    shutil.copytree(source.folder, folder, dirs_exist_ok=True)
    save_file(change(load_file(source.folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_every_type_is_tested():
    assert {model_type for model_type, *_ in SEEING.values()} | QWEN_4.keys() == KINDS.keys()


@pytest.mark.parametrize("model_type", QWEN_4)
def test_qwen4s_tower_and_axes_are_those_of_transformers(tmp_path, device, model_type):
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text = sizes | QWEN_4[model_type]
    source = Seeing.built(tmp_path, model_type, text, SEEING["qwen3_5"][3])
    folder, inputs = ModelFolder(tmp_path), source.inputs(CHATS[0])
    kind = KINDS[model_type](folder.whole_config())
    ours = Processor(kind, folder.companion_files())(Picture("a photo", PHOTO))
    rows = Tower(kind, TowerWeights(folder.tower_tensors(), kind.modules), device, "float32")("a photo", ours)
    theirs = source.model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    assert error(rows, torch.stack(theirs)) < TOLERANCE
    assert len(kind.layout(ours, IDS.get).ids) == (inputs["input_ids"] == IDS["<soft>"]).sum()
    rotary = source.model.model.language_model.rotary_emb
    pairs = len(rotary.inv_freq)
    axes = rotary.recomposition_frequencies(torch.arange(3.0)[:, None].repeat(1, pairs))
    assert kind._axes(kind.sections, pairs) == axes[:pairs].tolist()


def test_text_needs_no_pytorch_and_an_image_says_so(seeing):
    script = """if True:
        import sys
        sys.modules["torch"] = None
        import shardwise
        model = shardwise.load(sys.argv[1], device="cpu", threads=1)
        model.generate(messages=[{"role": "user", "content": "Hi"}], max_new_tokens=1)
        model.generate(messages=[{"role": "user", "content": [{"type": "image", "image": sys.argv[2]}]}])
    """
    source = seeing("qwen3_5")
    PHOTO.save(path := source.folder.parent / "photo.png")
    last = run([sys.executable, "-c", script, source.folder, path]).stderr.splitlines()[-1]
    assert 'an image needs PyTorch; install it with pip install "shardwise[torch]"' in last


def test_the_first_image_reads_the_tower_and_nothing_else(load, seeing, monkeypatch):
    names, read = [], TowerWeights.read
    monkeypatch.setattr(TowerWeights, "read", lambda weights, key: names.append(key) or read(weights, key))
    model = load(seeing("qwen3_5"))
    model.generate(messages=chat("Hi"), max_new_tokens=1)
    assert not names
    model.generate(**ONE)
    assert sorted(names) == sorted(n for n in seeing("qwen3_5").model.model.state_dict() if n.startswith("visual."))
    names.clear()
    load(seeing("qwen3_5"), images=True)
    assert names


@pytest.mark.parametrize("name", ["gemma3", "gemma4_unified", "qwen3_vl"])
def test_a_sharded_folder_holds_the_tower(load, seeing, tmp_path, name):
    source, options = seeing(name), {"reproducible": True, "dtype": "bfloat16"}
    expected = results(model := load(source, **options))
    model.save(tmp_path / "saved")
    loading.shard(ModelFolder(tmp_path / "saved"), tmp_path / "again", 3, None)
    assert results(load(tmp_path / "again", tp=2, **options)) == expected

    load(source, images=False).save(tmp_path / "again")
    older = load(tmp_path / "again")
    assert older.generate(messages=chat("Hi"), max_new_tokens=1).token_ids
    with pytest.raises(UnsupportedError, match="holds no vision tower; shard or save the original model again"):
        older.generate(**ONE)


def test_a_quantised_model_has_a_dense_tower(load, seeing, tmp_path):
    source = seeing("qwen3_vl")
    decoded = decode_chats(load(source, quantize="int8"), CHATS, 2)
    assert (
        worst_error(source, CHATS, decoded)
        < worst_error(source, [chat(photo(40, 24, 1), "What is it? " * 8)], decoded) / 4
    )

    def quantise(tensors):
        return {n: t.to(torch.int8) if "visual" in n and n.endswith("qkv.weight") else t for n, t in tensors.items()}

    with pytest.raises(UnsupportedError, match=r"qkv\.weight .* is quantised"):
        load(edited(source, tmp_path, quantise)).generate(**ONE)


def test_a_tower_that_is_incomplete_or_was_overwritten_is_refused(load, seeing, tmp_path):
    source = seeing("qwen3_vl")
    edited(source, tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "pos_embed" not in n})
    with pytest.raises(CheckpointError, match=r"lacks visual\.pos_embed\.weight"):
        load(tmp_path).generate(**ONE)
    model = load(edited(source, tmp_path, dict))
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(CheckpointError, match="has changed since the model was loaded"):
        model.generate(**ONE)


def test_a_tower_without_room_fails_clearly_and_may_be_tried_again(load, seeing, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")

    model = load(seeing("qwen3_vl"))
    with monkeypatch.context() as patch:
        patch.setattr(Tower, "_filled", exhausted)
        with pytest.raises(OutOfMemoryError, match="no room for the vision tower; load with images=True"):
            model.generate(**ONE)
    assert model.generate(**ONE).token_ids


@pytest.mark.parametrize("name", ["gemma3", "gemma4_unified", "qwen3_5"])
def test_an_update_reaches_the_tower_and_what_it_had_made(load, seeing, tower_runs, device, tmp_path, name):
    source = seeing(name)
    model = load(source, prefix_cache=True)
    results(model)
    model.update_weights(copy.deepcopy(source.model).to(device))
    results(model)
    assert len(tower_runs) == 1

    trained = Seeing(noisy(source.model), source.processor, tmp_path)
    trainers = copy.deepcopy(trained.model).to(device)
    model.update_weights(iter(trainers.state_dict().items()))
    for weight in trainers.parameters():
        weight.data.zero_()
    assert worst_error(trained, CHATS, decode_chats(model, CHATS, 2)) < TOLERANCE
    model.save(tmp_path)
    assert worst_error(trained, CHATS, decode_chats(load(tmp_path), CHATS, 2)) < TOLERANCE


def test_an_update_of_the_tower_alone_waits_for_a_call_and_outdates_its_prefix(load, seeing):
    source = seeing("qwen3_vl")
    model, trained = load(source, prefix_cache=True), copy.deepcopy(source)
    results(model)
    trained.model.model.visual = noisy(source.model.model.visual)
    tower = {name: tensor for name, tensor in trained.model.state_dict().items() if "visual" in name}
    with Reading(model._vision) as reading:
        reading.chat(model._tokenizer, CHATS[0], limit=1000)
        (update := threading.Thread(target=model.update_weights, args=[tower])).start()
        update.join(0.1)
        assert update.is_alive()
    update.join()
    assert worst_error(trained, CHATS, decode_chats(model, CHATS, 2)) < TOLERANCE

    model.update_weights({name: tensor.to("meta") for name, tensor in tower.items()})
    with pytest.raises(UnsupportedError, match="the vision tower has missed an update"):
        model.generate(**ONE)


def test_sleep_frees_the_tower(load, seeing):
    model = load(seeing("qwen3_vl"), images=True)
    model.sleep()
    with pytest.raises(StateError, match="asleep"):
        model.generate(**ONE)
    assert model._vision._tower is None
    model.wake()
    assert worst_error(seeing("qwen3_vl"), CHATS, decode_chats(model, CHATS, 2)) < TOLERANCE


def test_an_adapter_takes_images_unless_it_changes_the_tower(load, seeing, tmp_path):
    source = seeing("qwen3_vl")
    text = train(source, tmp_path / "text", target_modules=["q_proj", "down_proj"])
    both = train(source, tmp_path / "both", target_modules=["q_proj", "qkv"])
    adapted = Seeing(text.model, source.processor, text.folder)
    assert worst_error(adapted, CHATS, decode_chats(load(text), CHATS, 2)) < TOLERANCE
    model = load(source, lora={"text": text.folder, "both": both.folder})
    options = {"messages": CHATS[0], "max_new_tokens": 6, "suppress_tokens": list(IDS.values())}
    assert model.generate(adapter="text", **options).token_ids == adapted.generate(CHATS[0], 6)
    with pytest.raises(InputError, match="the adapter both changes the vision tower"):
        model.generate(adapter="both", **ONE)
    with pytest.raises(UnsupportedError, match="the adapter changes the vision tower"):
        load(both).generate(**ONE)


def test_plan_counts_the_tower_on_rank_0(seeing):
    source = seeing("gemma3")
    flags = [source.folder, "--tp", 2, "--dtype", "bfloat16", "--length", 64]
    without = plan(*flags, "--memory", "1GB")
    counted = plan(*flags, "--memory", "1GB", "--images")
    parameters = sum(p.numel() for name, p in source.model.model.named_parameters() if "language_model" not in name)
    added = [a["weights"] - b["weights"] for a, b in zip(counted["ranks"], without["ranks"], strict=True)]
    assert added == [2 * parameters, 0] == [counted["vision_tower"], 0]
