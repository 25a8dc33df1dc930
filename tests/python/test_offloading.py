"""Weights that a GPU has no room for. Tiny models are made to offload, in bands so small that every matrix is cut."""

import functools

import numpy as np
import pytest
import torch

import shardwise
import test_draft_heads
import test_lora
from cases import FAMILIES, RECENT
from processes import SCRIPTS, reports, run_ranks
from publishers import FORMS, publish, wide_model
from reference import TOLERANCE, Reference, assert_matches, build_model, decode, error, load_with
from shardwise import _core, devices
from shardwise.bench.engines.own import load_random
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.errors import ConfigError, OutOfMemoryError
from shardwise.families import describe
from test_plan import output_of, plan
from test_weight_updates import SPLITS, bits, noisy

pytest_plugins = ["image_fixtures"]
pair, tuned = test_draft_heads.pair, test_lora.tuned

ROUTES = {"streamed": 0, "by_rows": 4, "on_cpu": 256}  # The most rows that the CPU takes.
TERABYTES = {"num_hidden_layers": 400, "hidden_size": 8192, "intermediate_size": 400_000}
LLAMA = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 384, "num_hidden_layers": 2}


@pytest.fixture
def offloading(monkeypatch, gpu):
    """After a call, every model keeps only `kept` bytes of its weights on the card, or those that must stay."""
    usual = devices.engine_options

    def force(route="by_rows", kept=0, band_bytes=20_000):
        def options(**given):
            forced = usual(**given | {"offload": True})
            forced.forced_offload = _core.ForcedOffload(kept, band_bytes)
            return forced

        monkeypatch.setattr(devices, "engine_options", options)
        monkeypatch.setenv("SHARDWISE_OFFLOAD_ROWS", str(ROUTES.get(route, "")))

    return force


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def make(form, case):
        return publish(wide_model(case, **LLAMA if case == "llama" else {}), form, tmp_path_factory.mktemp(case))

    return make


@pytest.fixture
def shape(tmp_path):
    def save(name):
        make_config(*SHAPES[name]).save_pretrained(tmp_path)
        return tmp_path

    return save


def offloaded_share(model):
    placed = [each for rank in model._engine.placement().weights for each in rank]
    return sum(each.read_on_host for each in placed) / sum(each.read_on_host + each.read_on_device for each in placed)


def split_for(source, name):
    """Two ranks alone, if the model has too few heads for that split, or layers that stay together."""
    split = {"tp": 1, "pp": 1} | SPLITS[name]
    try:
        describe(source.model.config)[1].check_ranks(split["tp"], split["pp"])
    except ConfigError:
        return {"tp": 2}
    return split


def many_bits(model, source):
    """Of a long prompt, and of decoding for one request and for a crowd."""
    crowd = [source.prompt(3, seed) for seed in range(20)]
    return (
        bits(model),
        model.logits(source.prompt(200)).tobytes(),
        [own.tobytes() for _, own in decode(model, crowd, 4)],
    )


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", [*FAMILIES, *RECENT, "nemotron_h-latent", "gemma4-experts", "llama-wide_mlp"])
@pytest.mark.covering("case route")
def test_every_family_matches_transformers(offloading, reference, gpu, case, route, split):
    source = reference(case)
    offloading(route)
    with load_with(source, device=gpu, **split_for(source, split)) as model:
        assert offloaded_share(model) > 0.5
        assert_matches(model, source)


@pytest.mark.parametrize("kept", [0.3, 0.5, 0.7, 0.9])
@pytest.mark.parametrize("case", ["llama-256", "qwen3_5_moe", "gpt_oss", "gptj-12_heads"])
def test_any_share_may_stay(offloading, reference, gpu, case, kept):
    source = reference(case)
    with load_with(source, device=gpu) as model:
        whole = model.memory()[0].weights
    offloading("measured", int(kept * whole))
    with load_with(source, device=gpu) as model:
        (held,) = model.memory()
        assert (held.weights + held.host_weights, held.host_weights > 0) == (whole, True)
        assert_matches(model, source)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("quantize", [None, "int8", "int4", "fp8"])
@pytest.mark.parametrize("dtype", list(_core.DType.__members__))
@pytest.mark.parametrize("kernels", ["sm_90 amx", "sm_80 avx2", "sm_60 portable"])
@pytest.mark.parametrize("case", ["llama-256", "gptj-12_heads", "mixtral-256", "gpt_oss", "deepseek_v3", "qwen4_moe"])
@pytest.mark.covering("case quantize", "dtype quantize", "dtype kernels")
def test_reproducible_keeps_the_bits_of_the_gpu(
    offloading, monkeypatch, reference, gpu, case, kernels, dtype, quantize, split
):
    for name, value in zip(("SHARDWISE_GPU_KERNELS", "SHARDWISE_CPU_KERNELS"), kernels.split(), strict=True):
        monkeypatch.setenv(name, value)
    source, fixed = reference(case), {"device": gpu, "reproducible": True, "dtype": dtype, "quantize": quantize}
    with load_with(source, **fixed) as model:
        expected = many_bits(model, source)
    offloading("on_cpu")
    with load_with(source, **fixed, **split_for(source, split)) as model:
        assert offloaded_share(model) > 0.5
        assert many_bits(model, source) == expected


@pytest.mark.parametrize("band_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("form", "case"),
    [
        *((form, "llama") for form in FORMS if form != "mxfp4"),
        *((form, "qwen3_moe") for form in ("fp8-block", "modelopt-nvfp4", "awq-32")),
        ("mxfp4", "gpt_oss"),
    ],
)
@pytest.mark.covering("form case")
def test_every_published_format_runs_both_ways(offloading, published, gpu, form, case, band_bytes):
    source = published(form, case)
    fixed = {"device": gpu, "reproducible": True, "dtype": "bfloat16"}
    with load_with(source, **fixed) as model:
        expected = many_bits(model, source)
    offloading("by_rows", band_bytes=band_bytes)
    with load_with(source, **fixed) as model:
        assert many_bits(model, source) == expected
    with load_with(source, device=gpu, dtype="float32", tp=3) as model:
        assert_matches(model, source)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("quantize", [None, "int4", "fp8"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", ["llama-wide_mlp", "mixtral-wide"])
@pytest.mark.covering("case route quantize")
def test_16_bits_lose_no_more_than_twice_what_either_side_does(
    offloading, reference, gpu, case, dtype, quantize, route
):
    """Of the median position, since a near tie may send a token to another expert."""
    source = reference(case)
    prompts = [source.prompt(200, seed) for seed in range(8)]

    def logits(kind, device=gpu):
        with load_with(source, dtype=kind, device=device, quantize=quantize) as model:
            return np.concatenate([model.logits(prompts[0]), *(own for _, own in decode(model, prompts, 1))])

    exact, alone = logits("float32"), [logits(dtype, side) for side in (gpu, "cpu")[: 1 + (route != "streamed")]]
    offloading(route, band_bytes=1 << 20)
    errors = [np.abs(each - exact).max(axis=1) for each in (logits(dtype), *alone)]
    for rows in (slice(200), slice(200, None)):
        assert np.median(errors[0][rows]) < 2 * max(np.median(each[rows]) for each in errors[1:])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", ["llama-cut_groups", "gpt2", "nemotron_h-latent"])
def test_adapters_apply(offloading, tuned, gpu, case, route):
    source = tuned(case)
    offloading(route)
    with load_with(source.base, device=gpu, tp=2, lora=source.lora) as model:
        assert max(source.errors(model)) < TOLERANCE


@pytest.mark.parametrize("route", ["streamed", "by_rows"])
@pytest.mark.parametrize("name", test_draft_heads.ONE_OF_EACH)
def test_drafts_are_the_same(offloading, pair, gpu, name, route):
    target, drafter = pair(name)

    def drafted():
        found = test_draft_heads.draft(target, drafter, [target.prompt(70), target.prompt(5)], 12, device=gpu)
        return [(tokens, [each.tokens for each in rounds]) for tokens, rounds in found]

    expected = drafted()
    offloading(route)
    assert drafted() == expected


def test_the_policy_drafts_and_changes_no_token(offloading, reference, gpu):
    source = reference("llama-256")
    prompt = source.prompt(20) * 4
    offloading()
    with load_with(source, device=gpu, speculate="lookup") as model:
        assert model.generate(prompt, max_new_tokens=40).token_ids == source.generate(prompt, max_new_tokens=40)


def test_an_encoder_embeds(offloading, gpu, tmp_path):
    source = Reference.saved(build_model("bert", "MaskedLM").bert, tmp_path)
    with load_with(source, device=gpu) as model:
        expected = np.array(model.embed([source.prompt(40), source.prompt(3)]))
    offloading()
    with load_with(source, device=gpu) as model:
        assert error(np.array(model.embed([source.prompt(40), source.prompt(3)])), expected) < TOLERANCE


@pytest.mark.parametrize("quantize", [None, "int4", "fp8"])
@pytest.mark.parametrize("case", ["llama-256", "qwen3_5_moe"])
def test_updates_sleep_and_saving_reach_the_host(offloading, reference, gpu, tmp_path, case, quantize):
    source, options = reference(case), {"device": gpu, "tp": 2, "quantize": quantize}
    trained = Reference.saved(noisy(source.model), tmp_path / "trained")
    with load_with(trained, reproducible=True, **options) as model:
        on_card = bits(model)
    offloading()
    with load_with(trained, **options) as model:
        expected = bits(model)
    with load_with(source, **options) as model:
        before = bits(model)
        model.sleep()
        assert [use.weights for use in model.memory()] == [0, 0]
        model.wake()
        assert bits(model) == before != expected
        if quantize is None:  # One at a time, so that fused matrices are read back.
            for name, tensor in trained.model.state_dict().items():
                model.update_weights({name: tensor.to(gpu)})
        else:
            model.update_weights(trained.model)
        assert bits(model) == expected
        model.save(tmp_path / "saved")
    with shardwise.load(tmp_path / "saved", device=gpu, reproducible=True) as saved:
        assert bits(saved) == on_card


def test_processes_offload_unlike_shares(reference, gpu):
    source = reference("qwen3_5_moe")
    found = reports(run_ranks(gpu, 2, SCRIPTS / "offload.py", source.folder, gpu)[0])
    tokens = source.generate(list(range(70)), max_new_tokens=10)
    assert found == [{"tokens": tokens, "offloads": rank == 1} for rank in range(2)]


def test_a_model_may_be_closed_in_the_middle_of_a_step(offloading, reference, gpu):
    offloading("on_cpu")
    for _ in range(5):
        with load_with(reference("llama-256"), device=gpu, tp=2) as model:
            assert next(iter(model.stream([1, 2, 3], max_new_tokens=200))).token_ids


def test_room_is_kept_for_a_vision_tower(seeing, device):
    def pages(images):
        with shardwise.load(seeing("gemma3").folder, device=device, memory="1GB", images=images) as model:
            return model._engine.stats().page_capacity

    assert pages(None) == pages(True) < pages(False)


@pytest.mark.whole_gpu
def test_the_card_stays_under_the_cap(gpu):
    spec, cap = describe(make_config(*SHAPES["llama-3.2-1b"]))[1], 2_600_000_000
    with pytest.raises(OutOfMemoryError, match=r"under its cap \(memory\).*offload=True"):
        load_random(spec, devices.engine_options(device=gpu, memory=cap), "float16")
    free, usable = torch.cuda.mem_get_info(gpu)[0], _core.usable_memory(cap, on_gpu=True)
    with load_random(spec, devices.engine_options(device=gpu, memory=cap, offload=True), "float16") as model:
        prompts = np.random.default_rng(0).integers(30000, size=(300, 40)).tolist()
        assert len(model.generate([*prompts, list(range(5000))], max_new_tokens=4)) == 301
        (held,) = model.memory()
        assert 0.8 * usable < held.weights + held.kv_cache + held.workspace <= usable
        assert free - torch.cuda.mem_get_info(gpu)[0] <= cap


def test_a_cap_holds_on_any_device(reference, device):
    source = reference("llama-256")
    with load_with(source, device=device) as model:
        expected = model.generate([source.prompt(200)] * 30, max_new_tokens=20)
        (free,) = model.memory()
    room = free.weights + free.workspace + free.kv_cache // 4
    cap = room + 10**12 - _core.usable_memory(10**12, device != "cpu")
    with load_with(source, device=device, memory=cap) as model:
        found = model.generate([source.prompt(200)] * 30, max_new_tokens=20)
        (held,) = model.memory()
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert held.weights + held.kv_cache + held.workspace <= room
    with pytest.raises(OutOfMemoryError, match=r"the weights need .* under its cap \(memory\)"):
        load_with(source, device=device, memory=cap - room + free.weights // 2)


def test_a_model_that_fits_offloads_nothing(reference, load):
    source = reference("llama")
    model = load(source, offload=True)
    assert model.memory()[0].host_weights == 0
    assert bits(model) == bits(load(source))


def test_too_little_host_memory_is_refused_before_anything_is_read(gpu, tmp_path):
    make_config("llama", TERABYTES).save_pretrained(tmp_path)
    with pytest.raises(OutOfMemoryError, match=r"the offloaded weights need .* TB of host memory"):
        shardwise.load(tmp_path, device=gpu, offload=True)


def test_refusals(reference, monkeypatch, offloading, gpu):
    source = reference("llama")
    with pytest.raises(ConfigError, match=r"memory=500\.0 MB leaves nothing for the model, since CUDA"):
        load_with(source, device=gpu, memory="500MB")
    offloading()
    monkeypatch.setenv("SHARDWISE_OFFLOAD_ROWS", "many")
    with pytest.raises(ConfigError, match="SHARDWISE_OFFLOAD_ROWS=many is out of range; use 0 to 256"):
        load_with(source, device=gpu)


def placed(planned):
    return {each["role"]: (each["on_card"], each["on_host"]) for each in planned["offloading"]["weights"]}


def test_the_plan_suggests_offloading(shape):
    folder = shape("llama-3-8b")
    assert "offload=True (--offload)" in plan(folder, "--memory", "8GB", "--dtype", "float16")["verdict"]
    assert plan(folder, "--memory", "80GB", "--dtype", "float16", "--offload")["offloading"] is None
    text = output_of(folder, "--memory", "8GB", "--dtype", "float16", "--offload")
    assert all(part in text for part in ("It fits 8.0 GB", "in host memory", "Predicted for one request"))


@pytest.mark.parametrize(
    ("name", "memory", "last_to_leave"),
    [
        ("qwen3.5-35b-a3b-half", 8, "routed experts"),
        ("llama-3-8b", 8, "MLPs and shared experts"),
        ("llama-3-8b", 3, "attention, head and other matrices"),
    ],
)
def test_the_card_is_filled_with_what_is_read_most(shape, name, memory, last_to_leave):
    flags = ["--dtype", "float16", "--offload", "--length", 4096]
    planned = plan(shape(name), "--memory", f"{memory}GB", *flags)
    roles, (rank,) = placed(planned), planned["ranks"]
    edge = list(roles).index(last_to_leave)
    assert all(on_card == 0 for on_card, _ in list(roles.values())[:edge])
    assert min(roles[last_to_leave]) > 0
    assert all(on_host == 0 for _, on_host in list(roles.values())[edge + 1 :])
    assert (
        rank["weights"] + rank["host_weights"] == plan(shape(name), "--memory", "80GB", *flags)["ranks"][0]["weights"]
    )
    usable = _core.usable_memory(memory * 10**9, on_gpu=True)
    assert 0.85 * usable < rank["weights"] + rank["workspace"] + planned["offloading"]["kv_cache_bytes"] <= usable


def test_a_larger_batch_moves_more_weights(shape):
    flags = [shape("llama-3-8b"), "--memory", "12GB", "--dtype", "float16", "--offload", "--reproducible"]
    few, many = plan(*flags), plan(*flags, "--batch", 16)
    assert many["fits"]
    assert [each["offloading"]["needs_kv_cache_bytes"] for each in (few, many)] == [False, True]
    assert many["offloading"]["kv_cache_bytes"] >= 16 * 2048 * 131072 > few["offloading"]["kv_cache_bytes"]
    assert many["offloading"]["speed"]["tokens_per_second"] < few["offloading"]["speed"]["tokens_per_second"]


def test_the_plan_says_what_offloading_cannot_mend(shape, tmp_path):
    assert "that cannot be offloaded" in plan(shape("llama-3.2-1b"), "--memory", "0.8GB", "--offload")["verdict"]
    make_config("llama", TERABYTES).save_pretrained(tmp_path)
    assert "It does not fit this host" in plan(tmp_path, "--memory", "80GB", "--offload", "--length", 64)["verdict"]
