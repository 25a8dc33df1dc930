"""Whether PyTorch's threads slow the CPU engine down, when transformers' loop runs between its steps."""

import argparse
import functools

import torch
from probes import engine_tokens, random_model

import shardwise
from shardwise.bench.shapes import SHAPES
from shardwise.bench.timing import Workload, time_in_turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    live = random_model(parser.parse_args().shape, torch.float16)
    engine = shardwise.init_inference(live, kernel_inject=True)
    usual = torch.get_num_threads()

    def generate(threads: int, in_python: bool, prompts: list[list[int]], count: int) -> list[list[int]]:
        torch.set_num_threads(threads)
        options = {"logits_processor": [lambda _, scores: scores]} if in_python else {}
        return engine_tokens(engine, prompts, count, **options)

    cases = {
        "Our loop": (usual, False),
        "transformers' loop, 1 PyTorch thread": (1, True),
        f"transformers' loop, {usual} PyTorch threads": (usual, True),
    }
    engines = [functools.partial(generate, *case) for case in cases.values()]
    for name, timing in zip(cases, time_in_turns(engines, Workload(1, 4, 32, 11), live.config.vocab_size), strict=True):
        print(f"{name}: {timing.step.median if timing.step else 0:.2f} ms a step")


if __name__ == "__main__":
    main()
