"""Generates with two kinds of drafts, as one rank of several."""

import sys
from pathlib import Path

from processes import report
from shardwise import devices
from shardwise.checkpoints.folder import ModelFolder
from shardwise.distributed.job import current_job
from shardwise.loading import load_folder

folder, twin, device, pp = sys.argv[1:]
outcomes = {}
for name, speculate, drafts in (("lookup", "lookup", 0), ("twin", Path(twin), 3)):
    options = devices.engine_options(device=device, pp=int(pp), reproducible=True, timeout=60, job=current_job())
    options.speculation.fixed_drafts = drafts
    with load_folder(ModelFolder(folder), options, None, speculate=speculate) as model:
        results = model.generate(
            [[1, 2, 3] * 9, [4]], max_new_tokens=60, eos_token_id=[], seed=[0, 1], do_sample=True, temperature=0.7
        )
    outcomes[name] = {
        "tokens": [each.token_ids for each in results],
        "accepted": sum(each.accepted_tokens for each in results),
    }
report(**outcomes)
