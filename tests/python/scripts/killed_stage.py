"""One of two stages is killed while both are at work: killed_stage.py MODEL VICTIM."""

import os
import signal
import sys

import shardwise
from processes import failure_of, report

device = "cpu" if os.environ.get("DS_ACCELERATOR") == "cpu" else "cuda"
model = shardwise.load(sys.argv[1], pp=2, device=device, timeout=200)
streams = [model.stream([token], max_new_tokens=10**6) for token in (5, 6)]
if os.environ["RANK"] == sys.argv[2]:
    next(streams[1])
    os.kill(os.getpid(), signal.SIGKILL)
report(failure=failure_of(lambda: list(streams[0])))
