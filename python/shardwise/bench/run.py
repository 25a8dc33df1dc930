"""One model's benchmark."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwise import _core, devices
from shardwise.bench.ceilings import Ceilings, Gauge
from shardwise.bench.drafters import Drafting
from shardwise.bench.engines import Contestant
from shardwise.bench.engines.engine import Engine, Task
from shardwise.bench.formats import PUBLISHED, set_format
from shardwise.bench.offloading import Bounds
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Milliseconds, Timing, Workload, time_in_turns
from shardwise.bench.work import linear_weight_bytes, prefill_operations
from shardwise.checkpoints.folder import ModelFolder, make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.errors import InputError
from shardwise.families import describe
from shardwise.loading import check_before_reading, choose_dtype, require_decoder
from shardwise.speculation import Target


@dataclass(frozen=True)
class Measurement:
    model: str
    engine: str
    description: str
    dtype: str
    quantize: str | None
    workload: Workload
    first_token_ms: Milliseconds
    step_ms: Milliseconds | None
    linear_weight_bytes: int
    prefill_operations: int
    ceilings: Ceilings
    read_share: float | None
    arithmetic_share: float | None
    bounds_ms: Bounds | None  # With offloading. The read share is then that of the step's bound.


def _measurement(
    name: str, label: str, engine: Engine, spec: _core.ModelSpec, workload: Workload, timing: Timing, ceilings: Ceilings
) -> Measurement:
    stored, peak = spec.copy(), ceilings.float32_operations_per_second
    stored.quantization = engine.quantization
    weight_bytes = engine.weight_bytes or linear_weight_bytes(stored, engine.dtype)
    operations = workload.batch * prefill_operations(spec, workload.prompt_tokens)
    step = None if engine.speculates else timing.step
    bounds = engine.bounds(ceilings.offloading) if engine.bounds and ceilings.offloading else None
    least_ms = bounds.step if bounds else 1000 * weight_bytes / ceilings.read_bytes_per_second
    return Measurement(
        model=name,
        engine=label,
        description=engine.description,
        dtype=engine.dtype.name,
        quantize=devices.quantization_name(engine.quantization),
        workload=workload,
        first_token_ms=timing.first_token,
        step_ms=timing.step,
        linear_weight_bytes=weight_bytes,
        prefill_operations=operations,
        ceilings=ceilings,
        read_share=least_ms / step.median if step else None,
        arithmetic_share=1000 * operations / timing.first_token.median / peak if peak else None,
        bounds_ms=bounds,
    )


def benchmark(
    name: str,
    options: dict[str, Any],
    workloads: Sequence[Workload],
    peers: Sequence[Contestant] = (),
    *,
    dtype: str | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | None = None,
    random_weights: bool = False,
    speculate: str | None = None,
) -> list[Measurement]:
    """`name` is a built-in shape, a hub name or a folder. `options` are those of `devices.engine_options`."""
    checked, wanted = devices.engine_options(**options), devices.wanted_dtype(dtype)
    folder = None if name in SHAPES else ModelFolder(name, revision, subfolder=subfolder, token=token)
    config = folder.config() if folder else make_config(*SHAPES[name])
    if folder and quantize not in PUBLISHED:
        family, spec = folder.describe(devices.parse_quantization(quantize))
    else:
        family, spec = describe(config)
        set_format(family, spec, quantize)
    require_decoder(name, spec)
    length = max(workload.prompt_tokens + workload.new_tokens for workload in workloads)
    if length > spec.context:
        raise InputError(f"{length} prompt and new tokens pass {name}'s context of {spec.context}; ask for fewer")
    check_before_reading(spec, checked, wanted)
    has_random_codes = folder is None or random_weights or quantize in PUBLISHED
    drafting = None
    if speculate is not None:
        files, companions = None if has_random_codes else folder, folder.companions if folder else None
        drafting = Drafting(speculate, Target(name, family, spec, config, spec.quantization, files, companions), token)
        drafting.check()
    if folder and not has_random_codes:
        tensors = folder.tensors(family, spec)
    else:
        tensors = random_tensors(spec, wanted or devices.parse_dtype(config.to_dict().get("dtype") or "float16"))

    placed, batch = checked.devices, max(workload.batch for workload in workloads)
    threads = placed.threads or _core.host_cores()
    stored = choose_dtype(tensors, wanted)
    task = Task(
        config, spec, tensors, stored, options, placed.names[0], threads, batch, length, has_random_codes, drafting
    )
    gauge = Gauge(placed, threads)
    contestants, results = [Contestant("shardwise"), *peers], []
    with contextlib.ExitStack() as stack:
        engines = [contestant.start(task, stack) for contestant in contestants]
        for workload in workloads:
            timings = time_in_turns([engine.generate for engine in engines], workload, spec.vocabulary, gauge.sample)
            ceilings = gauge.take()
            for contestant, engine, timing in zip(contestants, engines, timings, strict=True):
                results.append(_measurement(name, contestant.label, engine, spec, workload, timing, ceilings))
    return results
