"""Two pipeline stages as processes, each with a seed of its own: stages.py MODEL OUT."""

import os
import sys
from pathlib import Path

import numpy as np

import shardwise
from processes import failure_of, report
from shardwise import _core, devices
from shardwise.checkpoints.folder import ModelFolder
from shardwise.distributed.job import current_job
from shardwise.loading import load_folder

folder, out, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
device = "cpu" if os.environ.get("DS_ACCELERATOR") == "cpu" else "cuda"
prompt = list(range(130))

with shardwise.load(folder, pp=2, device=device, reproducible=True, timeout=60) as model:
    prompts = [prompt[: 1 + 20 * row] for row in range(5)]
    sampled = model.generate(prompts, do_sample=True, seed=rank, max_new_tokens=20, logprobs=True)
    request = _core.RequestSpec()
    request.prompt, request.hidden_states = prompt, _core.HiddenStates.ALL
    states = model._engine.submit([request])[0].result().hidden
    np.savez(out / f"{rank}.npz", logits=model.logits(prompt), states=states, table=model._engine.look_up(prompt))
    model.save(out / "saved")
    report(summary=repr(model), weights=model.memory()[0].weights)
report(sampled=[[each.token_ids, each.logprobs] for each in sampled])

options = devices.engine_options(pp=2, device=device, reproducible=True, timeout=60, job=current_job())
options.led = True  # As under `shardwise serve`.
with load_folder(ModelFolder(folder), options, None) as model:
    if rank == 0:
        led = model.generate(prompts, do_sample=True, seed=0, max_new_tokens=20)
        report(led=[each.token_ids for each in led])
    else:
        model._engine.follow()

report(other_pp=failure_of(lambda: shardwise.load(folder, pp=1 + rank % 2, device=device, timeout=60)))
