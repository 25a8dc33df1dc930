"""llama.cpp's C interface, as llama-cpp-python compiles it for this processor."""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from shardwise.bench.engines.engine import Engine, Task
from shardwise.bench.engines.gguf_file import write_gguf
from shardwise.bench.work import streamed_matrices
from shardwise.errors import DeviceError, UnsupportedError


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _log_nothing(*_: Any) -> None:
    pass


def _open(task: Task, stack: contextlib.ExitStack) -> tuple[Any, int]:
    """The context, and the bytes that a step reads."""
    llama.llama_log_set(_log_nothing, None)
    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        sizes = write_gguf(task, path := Path(folder, "model.gguf"))
        if not (model := llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())):
            raise UnsupportedError("llama.cpp cannot load this model; omit --peer llama.cpp")
    stack.callback(llama.llama_model_free, model)

    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = task.threads
    settings.n_seq_max, settings.n_batch = task.batch, task.batch * task.length
    settings.n_ctx = task.batch * (task.length + 256)
    if not (context := llama.llama_init_from_model(model, settings)):
        raise UnsupportedError(f"llama.cpp cannot run {task.batch} sequences of {task.length} tokens; ask for less")
    stack.callback(llama.llama_free, context)
    return context, sum(sizes.get(name, 0) for name in streamed_matrices(task.spec))


def start(task: Task, stack: contextlib.ExitStack) -> Engine:
    if task.device != "cpu":
        raise UnsupportedError("--peer llama.cpp runs on the CPU; omit it, or use --device cpu")
    context, weight_bytes = _open(task, stack)
    batch = llama.llama_batch_init(task.batch * task.length, 0, 1)
    stack.callback(llama.llama_batch_free, batch)

    def step(rows: list[list[int]], past: int) -> list[int]:
        width = len(rows[0])
        batch.n_tokens = len(rows) * width
        for index in range(batch.n_tokens):
            row, column = divmod(index, width)
            batch.token[index], batch.pos[index] = rows[row][column], past + column
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, row, column == width - 1
        if status := llama.llama_decode(context, batch):
            raise DeviceError(f"llama.cpp failed with status {status}; omit --peer llama.cpp")
        logits = (llama.llama_get_logits_ith(context, last) for last in range(width - 1, batch.n_tokens, width))
        return [int(np.ctypeslib.as_array(row, [task.spec.vocabulary]).argmax()) for row in logits]

    def generate(prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        steps = [step(prompts, 0)]
        for past in range(len(prompts[0]), len(prompts[0]) + new_tokens - 1):
            steps.append(step([[token] for token in steps[-1]], past))
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    features = " ".join(re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode()))
    return Engine(
        f"llama-cpp-python {llama.__version__} with {features}",
        task.dtype,
        generate,
        task.spec.quantization,
        weight_bytes,
    )
