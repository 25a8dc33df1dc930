"""What the benchmarks share: step times, and memory as the system and the driver report it in fresh processes."""

import functools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

import shardwise
from shardwise import _core
from shardwise.bench.engines.own import model_tokens
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Workload, time_in_turns
from shardwise.checkpoints.folder import make_config
from shardwise.cli import output
from shardwise.compat.equivalence.stock import build_stock

Figures = dict[str, float]


def random_model(shape: str, dtype: torch.dtype) -> Any:
    """The same in every process, and quick to make: each tensor repeats one run of random numbers."""
    config = make_config(*SHAPES[shape])
    model = build_stock(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, dtype)  # With its masks and rotary tables.
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty_like(parameter, device="cpu")))
    model.tie_weights()
    run = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.02
    for parameter in model.parameters():
        for part in parameter.data.view(-1).split(len(run)):
            part.copy_(run[: len(part)])
    return model.eval()


def engine_tokens(engine: Any, prompts: list[list[int]], count: int, **options: Any) -> list[list[int]]:
    """Exactly `count` for each prompt, from what `init_inference` returned."""
    ids = torch.tensor(prompts, device=engine.device)
    mask = torch.ones_like(ids)
    tokens = engine.generate(ids, attention_mask=mask, max_new_tokens=count, min_new_tokens=count, **options)
    return list(tokens[:, -count:].tolist())


def step_milliseconds(model: shardwise.Model, vocabulary: int, *settings: dict[str, Any]) -> list[float]:
    """At batch 1, for each set of options of `generate`."""
    engines = [functools.partial(model_tokens, model, **options) for options in settings]
    timings = time_in_turns(engines, Workload(1, 128, 128, 3), vocabulary)
    return [timing.step.median for timing in timings if timing.step]


def step_seconds(model: shardwise.Model, batch: int, prompt_tokens: int, new_tokens: int) -> float:
    """From the last prompt's first token on, which keeps a slow prefill's noise out."""
    requests = [_core.RequestSpec() for _ in range(batch)]
    for request in requests:
        request.prompt, request.max_new_tokens = [1] * prompt_tokens, new_tokens
    tickets = model._engine.submit(requests)  # Dropping one would cancel it.
    early = len(tickets[-1].next().tokens)
    start = time.perf_counter()
    tickets[-1].result()
    return (time.perf_counter() - start) / (new_tokens - early)


def in_processes(count: int, device: str, *arguments: object) -> Figures:
    """Runs this program again as a job, and returns the largest of each figure that its ranks report."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    variables = {
        **os.environ,
        "DS_ACCELERATOR": device,
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
    }
    command = [*launcher, sys.argv[0], "--worker", json.dumps(arguments, default=str)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    ranks = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def report(figures: Figures) -> None:
    os.write(1, f"\n{json.dumps(figures)}\n".encode())


def meet() -> None:
    torch.distributed.all_reduce(torch.zeros(1))


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


class Watch:
    """Counts from a process with its libraries and its CUDA context. Ranks that share a GPU each get an equal part."""

    def __init__(self, device: str) -> None:
        shardwise.init_distributed()
        self._on_gpu, self._sharers = device == "cuda", 1
        if self._on_gpu:
            torch.cuda.set_device(torch.distributed.get_rank() % torch.cuda.device_count())
            self._gpu = torch.cuda.current_device()
            self._sharers = len(range(self._gpu, torch.distributed.get_world_size(), torch.cuda.device_count()))
            torch.zeros(1, device="cuda").cpu()
        meet()
        self._bare_host, self._bare_gpu = _resident("VmRSS"), self._gpu_bytes()
        meet()

    def _gpu_bytes(self) -> int:
        if not self._on_gpu:
            return 0
        free, total = torch.cuda.mem_get_info(self._gpu)
        return int((total - free) // self._sharers)

    def measure(self, action: Any) -> tuple[Any, Figures]:
        """What `action` returns; and its seconds, and the bytes held before it, at the peak and after it."""
        meet()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        host, gpu, done = [_resident("VmRSS")], [self._gpu_bytes()], threading.Event()

        def sample() -> None:
            while not done.wait(0.002):
                gpu.append(self._gpu_bytes())

        sampler = threading.Thread(target=sample if self._on_gpu else None, daemon=True)
        meet()
        sampler.start()
        start = time.perf_counter()
        result = action()
        figures = {"seconds": time.perf_counter() - start}
        meet()
        done.set()
        sampler.join()
        host += [_resident("VmHWM"), _resident("VmRSS")]
        gpu.append(self._gpu_bytes())
        for name, held, bare in (("host", host, self._bare_host), ("gpu", gpu, self._bare_gpu)):
            figures |= {
                f"{name} before": held[0] - bare,
                f"{name} peak": max(held) - bare,
                f"{name} after": held[-1] - bare,
            }
        figures["card rise"] = (max(gpu) - gpu[0]) * self._sharers  # Bounds each process, whenever its peak came.
        meet()
        return result, figures


def show(title: str, rows: dict[str, Figures], columns: Sequence[str]) -> None:
    table = output.new_table([""], list(columns))
    for name, figures in rows.items():
        scaled = (figures[c] if c == "seconds" else figures[c] / 1e9 for c in columns)
        table.add_row(name, *(f"{value:.3f}" for value in scaled))
    output.show(f"{title}; GB for the largest process", table)
