"""Generates with and without an adapter in one batch, as one of two ranks and then as one of two stages."""

import sys

import shardwise
from processes import report

folder, adapter, device = sys.argv[1:]
options = {"max_new_tokens": 8, "eos_token_id": [], "logprobs": True}
for pp in (1, 2):
    with shardwise.load(folder, device=device, pp=pp, reproducible=True, lora={"a": adapter}, timeout=60) as model:
        results = model.generate([[1, 2, 3]] * 2, prompt_options=[{"adapter": "a"}, None], **options)
    report(**{str(pp): [each.logprobs for each in results]})
