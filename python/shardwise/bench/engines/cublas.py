"""A yardstick: only the model's matrix products, replayed from a CUDA graph."""

import contextlib
import functools
from collections import Counter
from typing import Any

import torch

from shardwise import _core
from shardwise.bench.engines.engine import Engine, Task
from shardwise.bench.work import streamed_matrices
from shardwise.errors import ConfigError

# The first of each stands for all, since matrices that have the same input are one product.
_SAME_INPUT = (
    ("query", "key", "value", "attention_gate"),
    ("scan_query", "scan_key", "scan_value", "scan_gate", "scan_step", "scan_strength"),
    ("conv_in", "conv_in_gate", "conv_out_gate"),
    ("latent_down", "query_down"),
    ("up", "gate"),
)


def layer_shapes(spec: _core.ModelSpec) -> list[tuple[int, int]]:
    """The products of all layers, as (outputs, inputs)."""
    sizes, leaders = spec.required_tensors(), {role: roles[0] for roles in _SAME_INPUT for role in roles}
    outputs: Counter[tuple[int, str, int]] = Counter()
    for name in streamed_matrices(spec):
        if name.startswith("layers."):
            _, layer, role, _ = name.split(".")
            outputs[int(layer), leaders.get(role, role), sizes[name][1]] += sizes[name][0]
    return [(rows, inputs) for (_, _, inputs), rows in sorted(outputs.items())]


def start(task: Task, stack: contextlib.ExitStack) -> Engine:
    if task.device == "cpu":
        raise ConfigError("--peer cublas needs a GPU; leave it out, or use --device cuda")
    if task.spec.moes:
        raise ConfigError("--peer cublas has no yardstick for experts; leave it out")
    stack.enter_context(torch.cuda.device(task.device))
    stack.callback(torch.cuda.empty_cache)

    def random(*shape: int) -> Any:
        return torch.empty(shape, dtype=getattr(torch, task.dtype.name), device=task.device).normal_(std=0.02)

    spec = task.spec
    weights = [random(*shape) for shape in layer_shapes(spec)]
    weights.append(random(-(-spec.vocabulary // 16) * 16, spec.embedding))  # An odd size gets slower kernels.
    stack.callback(weights.clear)

    @functools.cache
    def recorded(rows: int, outputs: int) -> tuple[Any, Any]:
        """A graph, and the inputs that it reads."""
        inputs = {width: random(rows, width) for width in {weight.shape[1] for weight in weights}}

        def multiply() -> None:
            for weight in weights:
                torch.nn.functional.linear(
                    inputs[weight.shape[1]][: outputs if weight is weights[-1] else rows], weight
                )

        multiply()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            multiply()
        return graph, inputs

    stack.callback(recorded.cache_clear)

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        for rows in [sum(map(len, prompts))] + [len(prompts)] * (new_tokens - 1):
            recorded(rows, len(prompts))[0].replay()
        torch.cuda.synchronize()
        return []

    return Engine(f"the matrix products alone, through PyTorch {torch.__version__}", task.dtype, generate)
