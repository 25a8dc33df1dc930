"""A rank's bits: reproducible.py MODEL DEVICE."""

import hashlib
import sys

import shardwise
from processes import report

with shardwise.load(sys.argv[1], device=sys.argv[2], dtype="float16", reproducible=True) as model:
    report(logits=hashlib.sha256(model.logits(range(100)).tobytes()).hexdigest())
    report(tokens=model.generate([5], max_new_tokens=20, do_sample=True, seed=3).token_ids)
