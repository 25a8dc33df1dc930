"""What no family has yet: blocks that differ in their heads and formats. And windows, which free their pages."""

import numpy as np
import pytest

import shardwise
from reference import TOLERANCE, decode, decode_error, error, load_with
from sanitizer_workload import recent_model
from shardwise import _core, devices
from shardwise.checkpoints.random import random_tensors
from shardwise.errors import ConfigError, OutOfMemoryError
from shardwise.families.blocks import attention, changed, make_spec, mlp, moe, parallel
from shardwise.model import Model
from test_plan import plan

DENSE, INT8, INT4 = (_core.WeightFormat[name] for name in ("dense", "int8", "int4"))
ROTARY = changed(_core.RotarySpec(), frequencies=[1.0, 0.1, 0.01])
FEED = mlp(150, _core.Activation.SILU, gated=True)


def mixed_spec():
    wide = attention(6, 40, kv_heads=2, window=70, rotary=ROTARY, scale=20, qkv_format=INT4, out_format=INT8)
    narrow = attention(3, 12, bias=True, scale=20, out_format=INT4)
    layers = [
        [wide, changed(FEED, up_format=INT8)],
        [changed(FEED, width=200, down_format=INT4)],
        [parallel(narrow, changed(FEED, down_format=INT4), shares_norm=False)],
        [moe(changed(FEED, width=90, down_format=INT8), experts=5, top_k=2), changed(wide, window=0)],
    ]
    return make_spec(vocabulary=131, context=400, hidden=72, layers=layers, norm_bias=False, head_format=INT4)


def expanded(spec, tensors):
    """The dense model of the values that the quantised weights stand for."""
    prepared, dense, views = _core.prepare_sources(spec, tensors), changed(spec, quantization=DENSE), {}
    for name, size in spec.required_tensors().items():
        prepared[name].read_rows(size[0], 0, rows := np.empty(size, np.float32))
        views[name] = _core.SourceTensor(name, _core.Storage.borrow(rows), _core.DType.float32, 0, size, [size[1], 1])
    return dense, {name: _core.TiledTensor([_core.Tile(view)]) for name, view in views.items()}


def start(spec, tensors, **options):
    return Model(_core.Engine(spec, tensors, devices.engine_options(threads=2, **options)), spec, None, {}, {})


@pytest.mark.parametrize(("spec", "counts"), [(mixed_spec(), (2, 3)), (recent_model(quantization=INT4), (2,))])
def test_blocks_may_differ_in_shape_and_format(device, tmp_path, spec, counts):
    ids = [7 * index % 131 for index in range(200)]
    tensors = random_tensors(spec, _core.DType.float32)
    with start(spec, tensors, device=device, reproducible=True) as model:
        ((tokens, logits),) = decode(model, [ids], 4)
        model._engine.save(tmp_path, {})
    with start(*expanded(spec, tensors), device=device) as model:
        assert error(model.logits(ids + tokens[:-1])[-4:], logits) < TOLERANCE
    saved = _core.ShardedFolder(tmp_path)
    for tp in counts:
        with start(saved.spec, saved.tensors, device=device, reproducible=True, tp=tp) as model:
            assert model.logits(ids + tokens[:-1])[-4:].tobytes() == logits.tobytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": [[FEED]]}, "has no attention"),
        ({"layers": [[attention(2, 8), FEED, FEED]]}, "share the names of their tensors"),
        ({"layers": [[parallel(attention(2, 8, out_format=INT8), FEED, shares_norm=True)]]}, "two formats"),
        ({"layers": [[attention(2, 8)], [attention(2, 16, kv_distance=1)]]}, "no earlier layer of its shape"),
        ({"layers": [[attention(2, 8)], [changed(_core.ShortConvSpec(), taps=5)]]}, "span 5 tokens"),
        ({"token_format": INT4}, "neither dense nor in int8"),
    ],
)
def test_lists_that_cannot_run_are_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        changed(mixed_spec(), **fields).validate()


# Of the five windowed layers and the full one, if none freed anything: tokens, K and V, heads, padded head, float32.
WHOLE_CACHE = 6 * 2048 * 2 * 2 * 16 * 4


def test_five_windows_in_six_need_a_third_of_the_cache(reference, device):
    source = reference("gemma3_text-five_windows")
    options = {"device": device, "max_batched_tokens": 128, "prefix_cache": True, "reproducible": True}
    with load_with(source, **options) as model:
        ((tokens, logits),) = decode(model, [source.prompt(1900)], 80)
    with load_with(source, kv_cache_bytes=WHOLE_CACHE // 3, **options) as model:
        assert decode(model, [source.prompt(1900)], 80)[0][1].tobytes() == logits.tobytes()
        assert decode_error(model, source, [source.prompt(1900) + tokens + [5] * 60], 8) < TOLERANCE
        assert model._engine.stats().prefix_hit_tokens == 1979 // 16 * 16
        assert model.memory()[0].kv_cache <= WHOLE_CACHE // 3


def test_a_cache_that_a_pass_keeps_frees_nothing(reference, device):
    source, first, second = reference("gemma3_text-five_windows"), _core.RequestSpec(), _core.RequestSpec()
    first.prompt, first.keeps_cache = source.prompt(600), True
    with load_with(source, device=device, max_batched_tokens=128, kv_cache_bytes=WHOLE_CACHE // 3 + 2**17) as model:
        (kept,) = model._engine.submit([first])
        kept.result()
        second.prompt, second.scored_positions, second.past, second.past_length = [5], [0], kept.id, 130
        logits = model._engine.submit([second])[0].result().logits
        assert error(logits, source.logits([*first.prompt[:130], 5])[-1]) < TOLERANCE
        first.prompt = source.prompt(800)
        with pytest.raises(OutOfMemoryError, match="capped at 768 tokens"):
            model._engine.submit([first])[0].result()


def test_plan_counts_the_windows(reference):
    source = reference("gemma3_text-five_windows")
    (planned,) = plan(source.folder, "--device", "cpu", "--length", 2000)["ranks"]
    with shardwise.load(source.folder, device="cpu") as model:
        model.generate(source.prompt(1990), max_new_tokens=10)
        assert model.memory()[0].kv_cache == planned["kv_cache"] < WHOLE_CACHE
