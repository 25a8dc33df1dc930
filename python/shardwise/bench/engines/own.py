"""shardwise, through `Model.generate`."""

import contextlib
import functools
from typing import Any

from shardwise import _core, devices
from shardwise.bench.engines.engine import Engine, Task
from shardwise.bench.offloading import bounds, offloads
from shardwise.bench.work import linear_weight_bytes
from shardwise.checkpoints.random import random_tensors
from shardwise.checkpoints.random_codes import random_codes
from shardwise.model import Model


def load_random(spec: _core.ModelSpec, options: _core.EngineOptions, dtype: str) -> Model:
    options.devices.dtype = devices.parse_dtype(dtype)
    tensors = random_tensors(spec, options.devices.dtype) | random_codes(spec)
    return Model(_core.Engine(spec, tensors, options), spec, None, {}, {})


def model_tokens(model: Model, prompts: list[list[int]], count: int, **options: Any) -> list[list[int]]:
    return [out.token_ids for out in model.generate(prompts, max_new_tokens=count, **options)]


def start(task: Task, stack: contextlib.ExitStack) -> Engine:
    options = devices.engine_options(**task.options)
    options.devices.dtype = task.dtype
    spec, codes = task.spec, random_codes(task.spec) if task.has_random_codes else {}
    tensors, drafts = task.tensors | codes, ""
    if task.drafting:
        tensors, drafts = task.drafting.attach(options, spec, tensors)
    model = stack.enter_context(Model(_core.Engine(spec, tensors, options), spec, None, {}, {}))
    placed, ranks = model._engine.placement().weights, options.devices
    least = functools.partial(bounds, placed, ranks.stage_ranks, streams=ranks.reproducible)
    return Engine(
        description=model._summary + ", with random codes" * bool(codes) + drafts,
        dtype=task.dtype,
        generate=functools.partial(model_tokens, model),
        quantization=spec.quantization,
        weight_bytes=linear_weight_bytes(spec, task.dtype),
        speculates=task.drafting is not None,
        bounds=least if offloads(placed) else None,
    )
