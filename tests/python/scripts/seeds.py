"""Each rank samples with a seed of its own: seeds.py MODEL DEVICE."""

import os
import sys

import shardwise
from processes import report

with shardwise.load(sys.argv[1], device=sys.argv[2], reproducible=True) as model:
    report(tokens=model.generate([5], max_new_tokens=20, do_sample=True, seed=int(os.environ["RANK"])).token_ids)
