"""transformers on PyTorch, eager or compiled, with the model on one device, or offloaded by accelerate."""

import contextlib
import copy
from typing import Any

import torch
import transformers

from shardwise import _core
from shardwise._util import arguments, extras
from shardwise.bench.engines.engine import Engine, Task
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.classes import build_decoder
from shardwise.compat.filling import fill
from shardwise.compat.on_device import OnDevice
from shardwise.errors import ConfigError


def _offloads(task: Task) -> bool:
    return task.device != "cpu" and bool(task.options.get("offload"))


def _dispatch(model: Any, task: Task) -> None:
    """What device_map="auto" does, with the same cap as ours."""
    accelerate = extras.require("accelerate", "accelerate", "peers", "--peer transformers with --offload")
    card, cap = torch.device(task.device).index, task.options.get("memory")
    room = _core.usable_memory(arguments.byte_count("memory", cap), on_gpu=True) if cap else None
    limits = {card: room or torch.cuda.mem_get_info(card)[0], "cpu": _core.free_memory_of("cpu").free * 2}
    places = accelerate.infer_auto_device_map(model, limits, no_split_module_classes=list(model._no_split_modules))
    accelerate.dispatch_model(model, places)


def build_model(task: Task) -> Any:
    """On a GPU it draws weights of its own, which is far quicker."""
    dtype, on_cpu = getattr(torch, task.dtype.name), task.device == "cpu" or _offloads(task)
    with OnDevice(dtype, "meta" if on_cpu else task.device):
        model = build_decoder(copy.deepcopy(task.config), dtype=dtype).eval()
    if on_cpu:
        fill(Anatomy(model), task.tensors, torch.device("cpu"), dtype)
    return model


def _compile_decoding(model: Any, task: Task) -> None:
    """With a static cache, transformers compiles the decode step itself."""
    if task.device == "cpu":
        raise ConfigError("--peer transformers:compiled needs a GPU; leave out :compiled, or use --device cuda")
    model.generation_config.cache_implementation = "static"


def start(task: Task, stack: contextlib.ExitStack) -> Engine:
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(task.threads)
    model = build_model(task)
    stack.callback(torch.cuda.empty_cache)
    if _offloads(task):
        _dispatch(model, task)
    else:
        stack.callback(model.to, "meta")
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    compiled = task.options.get("compiled", False)
    if compiled:
        _compile_decoding(model, task)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=task.device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, min_new_tokens=new_tokens
        )
        return list(output[:, ids.shape[1] :].tolist())

    versions = f"transformers {transformers.__version__} on PyTorch {torch.__version__}"
    return Engine(
        versions + ", compiled with a static cache" * compiled + ', device_map="auto"' * _offloads(task),
        task.dtype,
        generate,
    )
