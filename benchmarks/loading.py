"""Time and memory of loading from files, beside transformers. The page cache is warm."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from probes import Figures, Watch, in_processes, random_model, report, show
from transformers import AutoConfig, AutoModelForCausalLM

import shardwise
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import ModelFolder
from shardwise.loading import shard


def worker(how: str, folder: str, device: str) -> None:
    watch, config = Watch(device), AutoConfig.from_pretrained(folder)
    with shardwise.OnDevice(dtype=torch.float16, device="meta"):
        empty = AutoModelForCausalLM.from_config(config)  # This also does the slow imports.

    def load() -> Any:
        if how == "load":
            return shardwise.load(folder, device=device)
        if how == "init_inference":
            size = {"tp_size": torch.distributed.get_world_size()}
            return shardwise.init_inference(empty, tensor_parallel=size, kernel_inject=True, checkpoint=folder)
        placement = {"device_map": "cuda"} if device == "cuda" else {}  # Needs accelerate.
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, **placement)
        for parameter in model.parameters():
            parameter.data.view(-1)[::1024].sum().item()  # On the CPU they are only mapped until they are read.
        return model

    model, figures = watch.measure(load)
    report(figures | {"weights": model.get_memory_footprint() if how == "peer" else model.memory()[0].weights})


def write_folders(shape: str, root: Path) -> None:
    model = random_model(shape, torch.float16)
    model.save_pretrained(root / "safetensors")
    model.config.save_pretrained(root / ".bin")
    torch.save(model.state_dict(), root / ".bin/pytorch_model.bin")
    shard(ModelFolder(root / "safetensors"), root / "pre-sharded", 2, None)


def median_of_runs(ranks: int, how: str, folder: Path, device: str, repeats: int) -> Figures:
    runs = [in_processes(ranks, device, how, folder, device) for _ in range(repeats)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of")
    flags = parser.parse_args()
    cases = [("from_pretrained", "peer", "safetensors", 1)]
    cases += [("load", "load", "safetensors", ranks) for ranks in (1, 2, 4)]
    cases += [("load", "load", ".bin", 2), *(("load", "load", "pre-sharded", ranks) for ranks in (1, 2))]
    cases += [("init_inference on meta", "init_inference", "safetensors", 2)]
    with tempfile.TemporaryDirectory() as root:
        write_folders(flags.shape, Path(root))
        rows = {
            f"{label}, {files}, {ranks} rank{'s' * (ranks > 1)}": median_of_runs(ranks, how, Path(root, files), flags.device, flags.repeats)
            for label, how, files, ranks in cases
        }
    show(f"{flags.shape} in float16 on {flags.device}", rows, ["seconds", "weights", "host peak", *["gpu peak"] * (flags.device == "cuda")])


if __name__ == "__main__":
    worker(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--worker"] else main()
