"""What the child processes of the check do. Their models need no transformers, which is slow to import."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardwise import _core, devices, links
from shardwise.bench.collectives.children import Note, serve
from shardwise.bench.engines.own import load_random
from shardwise.distributed.job import current_job
from shardwise.distributed.rendezvous import reporting_failures
from shardwise.errors import NonFiniteError
from shardwise.families import blocks

MOST_RANKS = 8  # That keep the same bits.

_SECONDS_EACH = 0.1  # For timing one collective at one size.
_PROMPT_LENGTHS = (600, 70, 9, 3, 1)  # The longest takes two-shot all-reduces, and is cut for a pipeline.


def _model(hidden: int, heads: int, vocabulary: int) -> _core.ModelSpec:
    """Like Llama, with a layer for each stage that there can be. One has experts, so that routing is covered."""
    rotary = blocks.changed(_core.RotarySpec(), frequencies=[10_000 ** (-pair / 32) for pair in range(32)])
    attention = blocks.attention(heads, 64, kv_heads=heads // 4, rotary=rotary)
    mlp = blocks.mlp(hidden, _core.Activation.SILU, gated=True)
    layers: list[list[blocks.Block]] = [[attention, mlp] for _ in range(MOST_RANKS)]
    layers[1][1] = blocks.moe(mlp, experts=4, top_k=2, normalizes=True)
    return blocks.make_spec(
        hidden=hidden, vocabulary=vocabulary, context=2048, layers=layers, norm=_core.NormKind.RMS, norm_bias=False
    )


def _options(task: Note, *, reproducible: bool) -> _core.EngineOptions:
    options = devices.engine_options(
        **task["engine"], reproducible=reproducible, kv_cache_bytes="256MB", job=current_job()
    )
    options.devices.dtype = devices.parse_dtype(task["dtype"])
    return options


def _sizes(placed: _core.DeviceOptions) -> dict[_core.Exchange, list[int]]:
    """Rows, up to those of the largest step."""
    decoding = [1, 4, 16, 64, 256] if placed.on_gpu else [1, 4, 16]
    tokens = [*decoding, 2048 if placed.on_gpu else 256]
    if placed.stages > 1:
        return {_core.Exchange.shift: [1, 16, *tokens[4:]] if placed.on_gpu else tokens}
    return {
        _core.Exchange.all_reduce: tokens,
        _core.Exchange.gather: [1, decoding[-1]],
        _core.Exchange.gather_logits: [1, 16],
        _core.Exchange.broadcast: [1, decoding[-1]],
    }


def _describe(transport: _core.TransportInfo) -> Note:
    return {field: getattr(transport, field) for field in ("name", "through_host_memory", "waits_outside_kernels")}


def _collectives(task: Note) -> Iterator[Note]:
    """With the widths of Llama-3 8B."""
    placed = _options(task, reproducible=False).devices
    with reporting_failures(placed):
        bench = _core.CollectiveBench(_model(4096, 32, 128256), placed)
    for exchange, sizes in _sizes(placed).items():
        for rows in sizes:
            yield {"doing": f"{exchange.name} of {rows} rows"}
            result = bench.measure(exchange, rows, _SECONDS_EACH)
            figures = {"bytes": result.bytes, "microseconds": 1e6 * result.seconds}
            figures |= {"checked": result.checked, "wrong": result.wrong}
            yield {
                "transport": _describe(bench.transport(exchange)),
                "timing": {"collective": exchange.name, "rows": rows} | figures,
            }
    yield {"doing": "closing"}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _run_model(task: Note) -> Iterator[Note]:
    spec, options = _model(256, 8, 4001), _options(task, reproducible=True)
    random = np.random.default_rng(0)
    prompts = [random.integers(spec.vocabulary, size=length).tolist() for length in _PROMPT_LENGTHS]
    yield {"doing": "loading"}
    with reporting_failures(options.devices):
        model = load_random(spec, options, task["dtype"])
    with model:
        yield {"transport": _describe(model._engine.placement().transport), "doing": "prefill"}
        logits = model.logits(prompts[0])
        if not np.isfinite(logits).all():
            raise NonFiniteError("the logits hold NaN or infinity")
        digests = {"logits": _digest(logits.tobytes())}
        yield {"doing": "decoding"}
        greedy = model.generate(prompts, max_new_tokens=24, logprobs=True, top_logprobs=3)
        sampled = model.generate(prompts[1:], max_new_tokens=24, do_sample=True, top_k=40, top_p=0.9, seed=1)
        digests |= {"greedy tokens": _digest(repr(greedy).encode()), "sampled tokens": _digest(repr(sampled).encode())}
        yield {"digests": digests, "doing": "closing"}


def _driver() -> str | None:
    try:
        return " ".join(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0].split())
    except OSError:
        return None


def _survey(task: Note) -> Iterator[Note]:
    ordinals = sorted({int(name.removeprefix("cuda:")) for name in task["devices"] if name != "cpu"})
    gpus = [
        {"device": f"cuda:{ordinal}", "name": gpu.name, "memory": gpu.memory, "compute_capability": gpu.capability}
        for ordinal, gpu in zip(ordinals, map(_core.describe_gpu, ordinals), strict=True)
    ]
    pairs = [
        {"between": [f"cuda:{first}", f"cuda:{second}"], "link": links.link_between(first, second).name}
        for first, second in itertools.combinations(ordinals, 2)
    ]
    yield {"hardware": {"gpus": gpus, "links": pairs, "driver": _driver(), "cuda": _core.describe_cuda_build() or None}}


def perform(task: Note) -> Iterator[Note]:
    return {"survey": _survey, "collectives": _collectives, "model": _run_model}[task["kind"]](task)


if __name__ == "__main__":
    serve(perform)
