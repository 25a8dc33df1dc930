"""Time and memory of loading from files, beside transformers. The page cache is warm."""

import argparse
import gc
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from probes import Figures, Watch, in_processes, random_model, report, show
from published_files import LAYOUTS, write_published
from transformers import AutoConfig, AutoModelForCausalLM

import shardwise
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import ModelFolder
from shardwise.loading import shard


def meta_model(folder: str) -> Any:
    with shardwise.OnDevice(dtype=torch.float16, device="meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def load(how: str, folder: str, device: str) -> Any:
    if how == "load":
        return shardwise.load(folder, device=device)
    if how == "init_inference":
        size = {"tp_size": torch.distributed.get_world_size()}
        return shardwise.init_inference(meta_model(folder), tensor_parallel=size, kernel_inject=True, checkpoint=folder)
    placement = {"device_map": "cuda"} if device == "cuda" else {}  # Needs accelerate.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, **placement)
    for parameter in model.parameters() if device == "cpu" else ():
        parameter.data.view(-1)[::1024].sum()  # They are only mapped until they are read.
    return model


def measure(watch: Watch, how: str, folder: str, device: str, repeats: int) -> Figures:
    """The first load's memory, and the best time."""
    runs = []
    for _ in range(repeats):
        model, figures = watch.measure(lambda: load(how, folder, device))
        figures["weights"] = model.get_memory_footprint() if how == "from_pretrained" else model.memory()[0].weights
        runs.append(figures)
        del model
        gc.collect()
        torch.cuda.empty_cache()
    seconds, files = min(run["seconds"] for run in runs), sum(path.stat().st_size for path in Path(folder).iterdir())
    return runs[0] | {"seconds": seconds, "files a second": files / seconds}


def worker(how: str, folder: str, device: str, repeats: int) -> None:
    meta_model(folder)  # Does the imports.
    report(measure(Watch(device), how, folder, device, repeats))


def layouts_in_this_process(shape: str, device: str, repeats: int) -> dict[str, Figures]:
    """Each folder is removed before the next is written, so none need reach the disk."""
    model, rows = random_model(shape, torch.float16), {}
    gc.freeze()  # Collections then skip the imported modules.
    for files in ("safetensors", *LAYOUTS):
        with tempfile.TemporaryDirectory() as root:
            folder = Path(root, files)
            write_published(model, files, folder) if files in LAYOUTS else model.save_pretrained(folder)
            rows[f"load, {files}, 1 rank"] = measure(Watch(device), "load", str(folder), device, repeats)
    gc.unfreeze()
    return rows


def upload_rate() -> float:
    """Bytes a second from pinned memory, at best."""
    host = torch.ones(1 << 30, dtype=torch.uint8, pin_memory=True)
    gpu, seconds = host.cuda(), []
    for _ in range(5):
        start = time.perf_counter()
        gpu.copy_(host)
        seconds.append(time.perf_counter() - start)
    return int(host.numel()) / min(seconds)


def write_folders(shape: str, root: Path, *, quantized: bool) -> None:
    model = random_model(shape, torch.float16)
    model.save_pretrained(root / "safetensors")
    if quantized:
        for layout in LAYOUTS:
            write_published(model, layout, root / layout)
        return
    model.config.save_pretrained(root / ".bin")
    torch.save(model.state_dict(), root / ".bin/pytorch_model.bin")
    shard(ModelFolder(root / "safetensors"), root / "pre-sharded", 2, None)


def cases_in_jobs(shape: str, device: str, repeats: int, *, quantized: bool) -> dict[str, Figures]:
    cases = [("from_pretrained", "safetensors", 1), *(("load", "safetensors", ranks) for ranks in (1, 2, 4))]
    cases += [("load", ".bin", 2), ("load", "pre-sharded", 1), ("load", "pre-sharded", 2)]
    cases += [("init_inference", "safetensors", 2)]
    if quantized:
        cases = [("load", files, ranks) for ranks in (1, 2) for files in ("safetensors", *LAYOUTS)]
    rows = {}
    with tempfile.TemporaryDirectory() as root:
        write_folders(shape, Path(root), quantized=quantized)
        os.sync()
        for how, files, ranks in cases:
            label = f"{how}, {files}, {ranks} rank{'s' * (ranks > 1)}"
            rows[label] = in_processes(ranks, device, how, Path(root, files), device, repeats)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=7, help="loads to take the best time of")
    parser.add_argument("--quantized", action="store_true", help="compare published quantised layouts with float16")
    parser.add_argument("--quick", action="store_true", help="the same in one process, whose peaks are rougher")
    flags = parser.parse_args()
    if flags.quick:
        os.environ["DS_ACCELERATOR"] = flags.device
        rows = layouts_in_this_process(flags.shape, flags.device, flags.repeats)
    else:
        rows = cases_in_jobs(flags.shape, flags.device, flags.repeats, quantized=flags.quantized)
    show(
        f"{flags.shape} in float16 on {flags.device}",
        rows,
        ["seconds", "files a second", "weights", "host peak", *["gpu peak"] * (flags.device == "cuda")],
    )
    if flags.device == "cuda":
        print(f"The GPU takes {upload_rate() / 1e9:.1f} GB/s from pinned memory")


if __name__ == "__main__":
    worker(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--worker"] else main()
