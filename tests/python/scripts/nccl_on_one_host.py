"""Chooses NCCL although the ranks share a host: nccl_on_one_host.py MODEL DEVICE PP."""

import hashlib
import os
import sys

import shardwise
from processes import report
from reference import decode

# NCCL takes two ranks on one GPU only if it believes them on two hosts. os.environ, which we read, stays as it is.
for name, value in {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo"}.items():
    os.putenv(name, value)

folder, device, pp = sys.argv[1:]
with shardwise.load(folder, device=device, pp=int(pp), dtype="float16", reproducible=True, timeout=60) as model:
    decoded = decode(model, [[*range(1, 90)], [5]], 6)
    sampled = model.generate([[7], [8, 9]], do_sample=True, top_k=20, seed=1, max_new_tokens=8)
report(
    logits=[hashlib.sha256(logits).hexdigest() for _, logits in decoded],
    tokens=[completion.token_ids for completion in sampled],
    summary=repr(model),
)
