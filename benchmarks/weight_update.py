"""Seconds that update_weights, sleep and wake take with random weights, and the memory that sleep frees."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shardwise import _core, devices
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.random import random_tensors
from shardwise.families import describe
from shardwise.model import Model
from shardwise.training import Updater


def show(label: str, action: Callable[[], Any], repeats: int = 1) -> None:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    print(f"{label:<52}", "  ".join(f"{each:7.3f} s" for each in seconds), flush=True)


def random_source(config: Any, device: str, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        source = AutoModelForCausalLM.from_config(config, dtype=dtype)
    source.to_empty(device=device).tie_weights()
    for parameter in source.parameters():
        parameter.data.normal_(0, 0.02)
    return source


def measure_sleep(model: Model, source: Any, device: str, generate: Callable[[], Any]) -> None:
    def free() -> int:
        return 0 if device == "cpu" else torch.cuda.mem_get_info(device)[0]

    def held() -> str:
        return f"{sum(rank.weights + rank.kv_cache + rank.workspace for rank in model.memory()) / 1e9:.3f} GB"

    expected, before, awake = generate(), free(), held()
    show("sleep()", model.sleep)
    print(f"  memory() falls from {awake} to {held()}, and the driver has {(free() - before) / 1e9:.3f} GB more")
    show("wake()", model.wake)
    show("64 short requests: after waking, and again", generate, 2)
    assert generate() == expected
    show("sleep(keep_weights=False)", lambda: model.sleep(keep_weights=False))
    show("update_weights, which wakes", lambda: model.update_weights(source))
    assert generate() == expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3-8b", choices=SHAPES)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--quantize")
    parser.add_argument("--sources", nargs="+", default=["float32", "bfloat16", "float16"], help="their types")
    arguments = parser.parse_args()

    model_type, fields = SHAPES[arguments.shape]
    config, device = AutoConfig.for_model(model_type, **fields), arguments.device
    family, spec = describe(config)
    spec.quantization = devices.parse_quantization(arguments.quantize)
    options = devices.engine_options(device=device, tp=arguments.tp)
    options.devices.dtype = _core.DType.float16
    engine = _core.Engine(spec, random_tensors(spec, options.devices.dtype), options)
    with Model(engine, spec, None, {}, {}, updater=Updater(family, spec, {}, options.devices.names)) as model:
        print(arguments.shape, "in float16:", model)

        def generate() -> Any:
            return model.generate([[1 + row] * 8 for row in range(64)], max_new_tokens=4, logprobs=True)

        for dtype in arguments.sources:
            source: Any = None  # So that two never take memory at once.
            torch.cuda.empty_cache()
            source = random_source(config, device, getattr(torch, dtype))
            generate()
            show(f"update_weights from {dtype} on {device}", lambda: model.update_weights(source), 3)  # noqa: B023
        if device != "cpu":
            expected = generate()
            on_host = {name: tensor.cpu() for name, tensor in source.state_dict().items()}
            model.sleep(keep_weights=False)
            show("update_weights from the host: waking, and awake", lambda: model.update_weights(on_host), 2)
            assert generate() == expected
        measure_sleep(model, source, device, generate)


if __name__ == "__main__":
    main()
