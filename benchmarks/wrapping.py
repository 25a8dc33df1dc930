"""What init_inference costs: memory while it takes over a float32 model as float16, its checks, and each token."""

import argparse
import functools
import json
import sys
import tempfile
import timeit

import torch
from probes import Watch, engine_tokens, in_processes, random_model, report, show

import shardwise
from shardwise.bench.engines.own import model_tokens
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Workload, time_in_turns
from shardwise.compat.equivalence.verdict import examine


def hand_over(shape: str, start: str, device: str) -> None:
    random_model("opt-125m", torch.float16)  # Does the imports.
    watch = Watch(device)
    model = random_model(shape, torch.float32).to(start)
    options = {"tensor_parallel": {"tp_size": torch.distributed.get_world_size()}, "kernel_inject": True}
    engine, figures = watch.measure(lambda: shardwise.init_inference(model, dtype=torch.float16, **options))
    report(figures | {"weights": engine.memory()[0].weights})


def compare_speed(shape: str, device: str, new_tokens: int) -> None:
    live = random_model(shape, torch.float16)
    figures = {"check at loading": 1e3 * min(timeit.repeat(lambda: examine(live), number=1, repeat=3))}
    with tempfile.TemporaryDirectory() as folder:
        engine = shardwise.init_inference(live, kernel_inject=True, save_mp_checkpoint_path=folder)
        model = shardwise.load(folder, device=device)

    def plain(prompts: list[list[int]], count: int) -> list[list[int]]:
        return model_tokens(model, prompts, count, min_new_tokens=count)

    wrapped = functools.partial(engine_tokens, engine)
    timings = time_in_turns([plain, wrapped], Workload(1, 16, new_tokens, 15), live.config.vocab_size)
    figures["check in a call"] = 1e3 * min(timeit.repeat(live._checked_runner, number=1, repeat=1000))
    for name, timing in zip(("Model", "engine"), timings, strict=True):
        figures[f"{name} step"] = timing.step.median if timing.step else 0
        figures[f"{name} first"] = timing.first_token.median
    report(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--new-tokens", type=int, default=128)
    flags = parser.parse_args()
    places = {"cpu": "host", "cuda": "gpu"} if flags.device == "cuda" else {"cpu": "host"}
    rows = {
        f"from {start}": in_processes(2, flags.device, "hand_over", flags.shape, start, flags.device)
        for start in places
    }
    columns = [f"{place} {moment}" for place in places.values() for moment in ("before", "peak", "after")]
    show(
        f"{flags.shape} on two processes on {flags.device}",
        rows,
        ["seconds", "weights", *columns, *["card rise"] * (flags.device == "cuda")],
    )

    times = in_processes(1, flags.device, "compare_speed", flags.shape, flags.device, flags.new_tokens)
    for name in ("Model", "engine"):
        print(f"{name}.generate: first token {times[f'{name} first']:.2f} ms, step {times[f'{name} step']:.3f} ms")
    print(f"Looking for edits: {times['check at loading']:.0f} ms at loading, {times['check in a call']:.3f} ms a call")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        job, *arguments = json.loads(sys.argv[2])
        hand_over(*arguments) if job == "hand_over" else compare_speed(*arguments)
    else:
        main()
