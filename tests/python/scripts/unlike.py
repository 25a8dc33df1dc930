"""Each rank's logits with other kernels than its partner's: unlike.py MODEL DEVICE VARIABLE KERNELS..."""

import os
import sys

import numpy as np

import shardwise

folder, device, variable, *kernels = sys.argv[1:]
rank = int(os.environ["RANK"])
os.environ[variable] = kernels[rank]
with shardwise.load(folder, device=device, dtype="bfloat16", timeout=60) as model:
    np.save(f"{folder}/logits-{rank}.npy", model.logits(range(131)))
    os.write(1, f"{model.generate([5], max_new_tokens=9).token_ids}\n".encode())
