"""Batches from generators, with no seed, around two that fail: many_prompts.py MODEL DEVICE."""

import sys

import shardwise
from processes import failure_of, report

with shardwise.load(sys.argv[1], device=sys.argv[2], reproducible=True) as model:
    prompts = [[index % 200] for index in range(700)]
    banned = [{"suppress_tokens": range(1000)}] + [None] * 699
    report(
        early=failure_of(lambda: model.generate([[1], [999]])),
        late=failure_of(lambda: model.generate(prompts, prompt_options=banned, max_new_tokens=50)),
    )
    own = ({"max_new_tokens": 1 + index % 3} for index in range(700))
    results = model.generate(iter(prompts), prompt_options=own, do_sample=True, logprobs=True)
    report(logprobs=[out.logprobs for out in results], scored=[one.logprobs for one in model.score(prompts, results)])
