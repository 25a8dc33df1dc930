"""Generates under a pattern, as one rank of several."""

import sys

import shardwise
from processes import report

folder, device, pp, pattern = sys.argv[1:]
with shardwise.load(folder, device=device, pp=int(pp), reproducible=True, speculate="lookup", timeout=60) as model:
    results = model.generate([[5, 6, 7], [8]], regex=pattern, do_sample=True, seed=[0, 1])
    report(tokens=[each.token_ids for each in results])
