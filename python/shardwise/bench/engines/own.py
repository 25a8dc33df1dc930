"""shardwise, through `Model.generate`."""

import contextlib
import functools
from typing import Any

from shardwise import _core, devices
from shardwise.bench.engines.engine import Engine, Task
from shardwise.checkpoints.random import random_tensors
from shardwise.model import Model


def load_random(spec: _core.ModelSpec, options: _core.EngineOptions, dtype: str) -> Model:
    options.devices.dtype = devices.parse_dtype(dtype)
    return Model(_core.Engine(spec, random_tensors(spec, options.devices.dtype), options), spec, None, {}, {})


def model_tokens(model: Model, prompts: list[list[int]], count: int, **options: Any) -> list[list[int]]:
    return [out.token_ids for out in model.generate(prompts, max_new_tokens=count, **options)]


def start(task: Task, stack: contextlib.ExitStack) -> Engine:
    options = devices.engine_options(**task.options)
    options.devices.dtype = task.dtype
    model = stack.enter_context(Model(_core.Engine(task.spec, task.tensors, options), task.spec, None, {}, {}))
    return Engine(model._summary, task.dtype, functools.partial(model_tokens, model), task.spec.quantization)
