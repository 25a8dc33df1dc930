"""`shardwise report`."""

import importlib.metadata
import importlib.util
import platform
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise import _core
from shardwise.cli import output
from shardwise.families import MODEL_TYPES

_PACKAGES = ("shardwise", "transformers", "torch", "huggingface_hub", "numpy", "deepspeed")


def _libraries() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        spec = importlib.util.find_spec(name)
        try:
            where = f" in {Path(spec.origin).parent}" if spec and spec.origin else ""
            found[name] = importlib.metadata.version(name) + where
        except importlib.metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


def _cpu() -> dict[str, Any]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {
        "name": next((value.strip() for key, _, value in lines if key.strip() == "model name"), platform.machine()),
        "cores": _core.host_cores(),
        "kernels": _core.cpu_kernel_sets(),
        "free_memory": _core.free_memory_of("cpu").free,
        "dtypes": list(_core.DType.__members__),
    }


def _gpu(index: int) -> dict[str, Any]:
    facts = _core.describe_gpu(index)
    return {
        "device": f"cuda:{index}",
        "name": facts.name,
        "memory": facts.memory,
        "compute_capability": f"{facts.capability // 10}.{facts.capability % 10}",
        "dtypes": [dtype.name for dtype in facts.dtypes],
        "problem": facts.problem or None,
    }


def _facts() -> dict[str, Any]:
    census = _core.count_gpus()
    return {
        "cpu": _cpu(),
        "gpus": [_gpu(index) for index in range(census.count)],
        "gpu_problem": census.problem or None,
        "cuda": _core.describe_cuda_build() or None,
        "libraries": _libraries(),
        "families": MODEL_TYPES,
    }


def report(
    as_json: output.Json = False,
    hide_operator_status: Annotated[bool, typer.Option("--hide_operator_status", hidden=True)] = False,
    hide_errors_and_warnings: Annotated[bool, typer.Option("--hide_errors_and_warnings", hidden=True)] = False,
) -> None:
    """List this machine's devices, the types that each can run, and the libraries in use."""
    facts = _facts()
    if as_json:
        output.show_json(facts)
        return
    cpu, size = facts["cpu"], _core.format_bytes
    devices = output.new_table(["device", "name", "memory", "kind", "types"], [])
    kind = f"{cpu['cores']} cores; {', '.join(cpu['kernels'])} kernels"
    devices.add_row("cpu", cpu["name"], f"{size(cpu['free_memory'])} free", kind, ", ".join(cpu["dtypes"]))
    for gpu in facts["gpus"]:
        kind = f"compute capability {gpu['compute_capability']}"
        devices.add_row(gpu["device"], gpu["name"], size(gpu["memory"]), kind, ", ".join(gpu["dtypes"]) or "none")
    problems = [gpu["problem"] for gpu in facts["gpus"] if gpu["problem"]]
    problems += [f"No GPU can be used: {facts['gpu_problem']}."] if facts["gpu_problem"] else []

    libraries = output.new_table(["library", "version"], [])
    for name, version in facts["libraries"].items():
        libraries.add_row(name, version)
    if not hide_operator_status:
        libraries.add_row("GPU kernels", facts["cuda"] or "not built")
    output.show(
        devices,
        *([] if hide_errors_and_warnings else problems),
        libraries,
        f"Families: {', '.join(facts['families'])}.",
    )
