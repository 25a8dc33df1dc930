"""Rank 1 fails its process group: deserter.py MODEL DEVICE HOW."""

import os
import signal
import sys

import torch

import shardwise
from processes import failure_of, report

folder, device, how = sys.argv[1:]
shardwise.init_distributed()
is_deserter = torch.distributed.get_rank() == 1
meeting = torch.distributed.new_group(backend="gloo")

if how == "never_loads":
    report(failure="" if is_deserter else failure_of(lambda: shardwise.load(folder, device=device, timeout=1)))
    torch.distributed.barrier(meeting)
    sys.exit()

# Loading has the same time limit as later waits, so the ranks do the slow imports first.
shardwise.load(folder, device=device).close()
model = shardwise.load(folder, device=device, timeout=5 if how == "never_calls" else 200)
if how == "never_calls":
    if not is_deserter:
        report(failure=failure_of(lambda: model.generate([5], max_new_tokens=3)))
    torch.distributed.barrier(meeting)
    report(afterwards=failure_of(lambda: model.generate([5], max_new_tokens=3)))
elif not is_deserter:
    report(failure=failure_of(lambda: list(model.stream([5], max_new_tokens=10**6))), weights=model.memory()[0].weights)
elif how == "dies":
    stream = model.stream([5], max_new_tokens=10**6)
    next(stream)
    os.kill(os.getpid(), signal.SIGKILL)
