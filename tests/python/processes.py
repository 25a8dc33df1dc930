"""Starts real processes for tests."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import shardwise
import warm
from shardwise import _core

SCRIPTS = Path(__file__).with_name("scripts")
SHIM = Path(shardwise.__file__).parent / "launcher" / "shim"
LAUNCH = [sys.executable, "-m", "shardwise", "launch"]


def environment(**changes):
    """None removes a variable."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(command, *, cwd=None, **variables):
    return subprocess.run(
        list(map(str, command)), env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=240
    )


def free_port():
    """Below those that the kernel hands out, so that no connection takes it while the ranks start."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 29_000)))
            return probe.getsockname()[1]


def job_variables(ranks, hosts=None):
    """For each rank. Each is a node with one slot, so all may use GPU 0. `hosts` has a letter for each."""
    common = {"WORLD_SIZE": ranks, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    if hosts:
        common |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        common |= {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": "/dev/stderr"}
    return [{"RANK": rank, **common, **({"NCCL_HOSTID": hosts[rank]} if hosts else {})} for rank in range(ranks)]


def _output_of(process):
    """A rank that hangs is ended, and shows where its threads are."""
    try:
        return process.communicate(timeout=240)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)
        return process.communicate(timeout=30)


def start_by_hand(device, ranks, script, *arguments, hosts=None, **variables):
    """With no launcher to end the others when one fails."""
    variables["DS_ACCELERATOR"] = "cpu" if device == "cpu" else None
    python = warm.python() if device == "cpu" else sys.executable
    command = list(map(str, [python, "-u", "-X", "faulthandler", SHIM / "shardwise_rank.py", script, *arguments]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen(command, env=environment(**own, **variables), **pipes) for own in job_variables(ranks, hosts)
    ]
    with ThreadPoolExecutor(ranks) as pool:  # A rank whose pipe is full would hold up the others.
        try:
            outputs = list(pool.map(_output_of, started))
        finally:
            for process in started:
                process.kill()
    return [subprocess.CompletedProcess(command, p.returncode, *out) for p, out in zip(started, outputs, strict=True)]


def run_ranks(device, ranks, script, *arguments, **variables):
    """Runs a script that must succeed, and returns its output and its errors."""
    if "hosts" not in variables and (device == "cpu" or _core.count_gpus().count >= ranks):
        launch, variables["DS_ACCELERATOR"] = (warm.launch(), "cpu") if device == "cpu" else (LAUNCH, None)
        results = [run([*launch, "--num_gpus", ranks, "--no_local_rank", script, *arguments], **variables)]
    else:
        results = start_by_hand(device, ranks, script, *arguments, **variables)
    errors = "".join(result.stderr for result in results)
    assert not any(result.returncode for result in results), errors
    return "".join(result.stdout for result in results), errors


def report(**findings):
    """For a rank: one line, in one write, which `reports` reads."""
    os.write(1, f"\nREPORT {json.dumps([int(os.environ.get('RANK', 0)), findings])}\n".encode())


def reports(output):
    """Each rank's findings, by rank."""
    found = {}
    for line in output.splitlines():
        if line.startswith("REPORT "):
            rank, findings = json.loads(line.removeprefix("REPORT "))
            found.setdefault(rank, {}).update(findings)
    return [found[rank] for rank in sorted(found)]


def failure_of(action):
    try:
        action()
    except shardwise.Error as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
