"""The longest pause of one stream while another client sends the server its heaviest requests.

The model is so small that a step takes no time, so a pause is the server's own.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from serving import random_model

from shardwise import devices
from shardwise.checkpoints.folder import make_config
from shardwise.server import running
from shardwise.server.limits import Limits
from shardwise.server.served import ServedModel

_SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_CONTEXT = 2**17
_PATH, _JSON = "/v1/completions", {"content-type": "application/json"}
_SCORED = {"echo": True, "max_tokens": 0}


def _with_schema(schema: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": "a", "max_tokens": 1, "stop_token_ids": [0], "structured_outputs": {"json": schema}}


_REQUESTS = {
    "4 KB, echo, 20 logprobs, n=128": {"prompt": "." * 4000, "logprobs": 20, "n": 128, **_SCORED},
    "The same with 700 tokens": {"prompt": "." * 700, "logprobs": 20, "n": 128, **_SCORED},
    "128 prompts of 1,024 ids, scored": {"prompt": [[300] * 1024] * 128, "logprobs": 1, **_SCORED},
    "4 MB of text": {"prompt": " aaab" * 800_000},
    "4 MB of ids": {"prompt": [[300] * 8000] * 128, "max_tokens": 0},
    "4 MB of empty lists": {"prompt": "a", "user": [[]] * 1_300_000},
    "A schema of 4 MB": _with_schema({"enum": [[]] * 1_300_000}),
    "A schema of 5,000 properties": _with_schema({"properties": {f"p{i}": {"maxLength": i} for i in range(5000)}}),
    "A schema of 20,000 names": _with_schema({"enum": [f"{i * 7919:x}" for i in range(20_000)]}),
    "A schema of 12 patterns at once": _with_schema({"allOf": [{"pattern": f"{c}.{{9}}$"} for c in "abcdefghijkl"]}),
}


def _send(port: int, body: bytes | None) -> tuple[int, int]:
    """The reply's status and size. With no body, it only waits."""
    if body is None:
        time.sleep(1)
        return 0, 0
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", _PATH, body, _JSON)
        response = connection.getresponse()
        return response.status, sum(map(len, iter(lambda: response.read(2**20), b"")))


def measure(port: int, body: bytes | None) -> tuple[float, int, int]:
    """Seconds of the longest pause, and the other client's status and bytes."""
    endless = {"prompt": [300], "max_tokens": _CONTEXT - 1, "stream": True, "logit_bias": {"300": 100}}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection, ThreadPoolExecutor() as pool:
        connection.request("POST", _PATH, json.dumps(endless), _JSON)
        stream = connection.getresponse()
        arrivals, other = [time.perf_counter()], pool.submit(_send, port, body)
        after = 200  # Reads that follow the other reply, since freeing its memory can pause the stream too.
        while after and stream.read1():
            arrivals.append(time.perf_counter())
            after -= other.done()
        return max(b - a for a, b in itertools.pairwise(arrivals)), *other.result()


def megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    config = make_config("llama", _SIZES | {"vocab_size": 2000, "max_position_embeddings": _CONTEXT})
    bodies = {name: json.dumps(fields, separators=(",", ":")).encode() for name, fields in _REQUESTS.items()}
    with (
        random_model(config, devices.engine_options(device="cpu", threads=1), "float32") as model,
        running.in_background(ServedModel(model, "tiny"), Limits()) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
    ):
        running.tune_process()
        for name, body in {"No other request": None, **bodies}.items():
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            before = megabytes("VmRSS")
            pauses, statuses, sizes = zip(*clients.map(measure, [server.port] * repeats, [body] * repeats), strict=True)
            reply = f"status {statuses[0]}, {sizes[0] / 1e6:.0f} MB"
            memory = f"{megabytes('VmHWM') - before:.0f} MB more memory"
            print(f"{name}: longest pause {1000 * median(pauses):.0f} ms; {reply}; {memory}", flush=True)


if __name__ == "__main__":
    main()
