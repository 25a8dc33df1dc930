"""Only rank 1 offloads: offload.py MODEL DEVICE."""

import os
import sys

from processes import report
from shardwise import _core, devices
from shardwise.checkpoints.folder import ModelFolder
from shardwise.distributed.job import current_job
from shardwise.loading import load_folder

options = devices.engine_options(device=sys.argv[2], offload=True, job=current_job())
if os.environ["RANK"] == "1":
    options.forced_offload = _core.ForcedOffload(0, 20_000)
with load_folder(ModelFolder(sys.argv[1]), options, None) as model:
    report(tokens=model.generate(list(range(70)), max_new_tokens=10).token_ids)
    report(offloads=model.memory()[0].host_weights > 0)
