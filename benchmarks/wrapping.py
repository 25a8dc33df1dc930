"""What init_inference costs: memory while it takes over a float32 model as float16, and time for each token."""

import argparse
import json
import statistics
import sys
import tempfile

import torch
from probes import Watch, in_processes, random_model, report, show

import shardwise
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Workload, time_generation


def hand_over(shape: str, start: str, device: str) -> None:
    random_model("opt-125m", torch.float16)  # Does the imports.
    watch = Watch(device)
    model = random_model(shape, torch.float32).to(start)
    options = {"tensor_parallel": {"tp_size": torch.distributed.get_world_size()}, "kernel_inject": True}
    engine, figures = watch.measure(lambda: shardwise.init_inference(model, dtype=torch.float16, **options))
    report(figures | {"weights": engine.memory()[0].weights})


def compare_speed(shape: str, device: str, new_tokens: int) -> None:
    """The two take turns, so that a busy machine slows both."""
    live = random_model(shape, torch.float16)
    with tempfile.TemporaryDirectory() as folder:
        engine = shardwise.init_inference(live, kernel_inject=True, save_mp_checkpoint_path=folder)
        model = shardwise.load(folder, device=device)

    def wrapped(prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts, device=engine.device)
        mask = torch.ones_like(ids)
        return engine.generate(ids, attention_mask=mask, max_new_tokens=count, min_new_tokens=count).tolist()

    def plain(prompts: list[list[int]], count: int) -> object:
        return model.generate(prompts, max_new_tokens=count, min_new_tokens=count)

    workload, vocabulary = Workload(1, 16, new_tokens, 1), live.config.vocab_size
    rounds = [[time_generation(generate, workload, vocabulary) for generate in (plain, wrapped)] for _ in range(15)]
    figures = {}
    for name, timings in zip(("Model", "engine"), zip(*rounds, strict=True), strict=True):
        figures[f"{name} step"] = statistics.median(timing.step_ms for timing in timings)
        figures[f"{name} first"] = statistics.median(timing.first_token_ms for timing in timings)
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


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        job, *arguments = json.loads(sys.argv[2])
        hand_over(*arguments) if job == "hand_over" else compare_speed(*arguments)
    else:
        main()
