"""Loads and closes a model again and again, and reports what is left: across_hosts.py MODEL DEVICE."""

import os
import sys
import threading
import time
from pathlib import Path

import shardwise
from processes import failure_of, report

counts = []
for _ in range(6):
    with shardwise.load(sys.argv[1], device=sys.argv[2], dtype="float16", reproducible=True, timeout=60) as model:
        logits = model.logits([*range(100)] * 2).tobytes().hex()  # Enough rows for a two-shot all-reduce.
        tokens = model.generate([5], do_sample=True, seed=1, max_new_tokens=20).token_ids
    while any(thread.name == "shardwise-network" for thread in threading.enumerate()):
        time.sleep(0.01)
    counts.append([len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")])
report(logits=logits, tokens=tokens, counts=counts, summary=repr(model))

os.environ.update(
    {"SHARDWISE_CPU_KERNELS": "portable", "SHARDWISE_GPU_KERNELS": "sm_60"} if os.environ["RANK"] == "1" else {}
)
report(unlike=failure_of(lambda: shardwise.load(sys.argv[1], device=sys.argv[2], reproducible=True)))
