"""One model's benchmark."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwise import _core, devices
from shardwise.bench import peer
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Workload, time_generation
from shardwise.checkpoints.folder import ModelFolder, make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.errors import InputError
from shardwise.extras import require_torch
from shardwise.families import describe
from shardwise.loading import load_folder
from shardwise.model import Model


@dataclass(frozen=True)
class Measurement:
    model: str
    placement: str
    dtype: str
    batch: int
    prompt_tokens: int
    new_tokens: int
    first_token_ms: float
    step_ms: float
    tokens_per_second: float
    linear_weight_bytes: int
    read_ceiling_bytes_per_second: float
    ceiling_share: float
    transformers_first_token_ms: float | None = None
    transformers_step_ms: float | None = None


def linear_weight_bytes(spec: _core.ModelSpec, dtype: _core.DType) -> int:
    """What a decode step must read: every matrix but the embedding tables, the output head included."""
    tables = {"positions.weight"} if spec.tied_head else {"positions.weight", "tokens.weight"}
    sizes = [size for name, size in spec.required_tensors().items() if name not in tables]
    return sum(outputs * inputs for outputs, inputs in sizes if inputs > 1) * (4 if dtype == _core.DType.float32 else 2)


def load_random(spec: _core.ModelSpec, options: _core.EngineOptions, dtype: Any) -> Model:
    options.devices.dtype = devices.parse_dtype(dtype)
    return Model(_core.Engine(spec, random_tensors(spec, options.devices.dtype), options), spec, None, {}, {})


def benchmark(
    name: str,
    options: _core.EngineOptions,
    workloads: Sequence[Workload],
    *,
    dtype: str | None = None,
    revision: str | None = None,
    random_weights: bool = False,
    compare: bool = False,
) -> list[Measurement]:
    """`name` is a built-in shape, a hub name or a folder."""
    if compare:
        require_torch("comparing with transformers")
    folder = None if name in SHAPES else ModelFolder(name, revision)
    config = folder.config() if folder else make_config(*SHAPES[name])
    _, spec = describe(config)
    for workload in workloads:
        if workload.prompt_tokens + workload.new_tokens > spec.context:
            raise InputError(
                f"{workload.prompt_tokens} + {workload.new_tokens} tokens pass {name}'s context of {spec.context}; "
                "ask for fewer"
            )

    ceiling = _core.measure_read_rate(options.devices)
    if folder and not random_weights:
        model = load_folder(folder, options, dtype)
    else:
        model = load_random(spec, options, dtype or config.to_dict().get("dtype") or "float16")
    plain: Any = {"do_sample": False, "eos_token_id": None, "stop_strings": None, "num_return_sequences": 1}
    with model:
        timings = [
            time_generation(lambda ids, count: model.generate(ids, max_new_tokens=count, **plain), w, spec.vocabulary)
            for w in workloads
        ]

    weight_bytes = linear_weight_bytes(spec, options.devices.dtype)
    results = [
        Measurement(
            model=name,
            placement=model._summary,
            dtype=options.devices.dtype.name,
            batch=workload.batch,
            prompt_tokens=workload.prompt_tokens,
            new_tokens=workload.new_tokens,
            first_token_ms=timing.first_token_ms,
            step_ms=timing.step_ms,
            tokens_per_second=1000 * workload.batch / timing.step_ms,
            linear_weight_bytes=weight_bytes,
            read_ceiling_bytes_per_second=ceiling,
            ceiling_share=1000 * weight_bytes / timing.step_ms / ceiling,
        )
        for workload, timing in zip(workloads, timings, strict=True)
    ]
    return _with_peer(results, config, options.devices, workloads) if compare else results


def _with_peer(
    results: list[Measurement], config: Any, placed: _core.DeviceOptions, workloads: Sequence[Workload]
) -> list[Measurement]:
    generate = peer.transformers_generate(config, placed)
    timings = [time_generation(generate, workload, config.vocab_size) for workload in workloads]
    del generate
    gc.collect()
    require_torch("comparing with transformers").cuda.empty_cache()
    return [
        replace(result, transformers_first_token_ms=timing.first_token_ms, transformers_step_ms=timing.step_ms)
        for result, timing in zip(results, timings, strict=True)
    ]
