"""One launch saves shards of .bin files, and the next loads them: reshard.py FOLDER save|load."""

import json
import os
import sys
from pathlib import Path

import deepspeed
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from processes import report

folder, step = Path(sys.argv[1]), sys.argv[2]
with deepspeed.OnDevice(dtype=torch.float16, device="meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "bins"))

if step == "save":
    files = [path.name for path in (folder / "bins").glob("*.bin")]
    description = folder / f"checkpoints-{os.environ['RANK']}.json"
    description.write_text(json.dumps({"type": "ds_model", "checkpoints": files, "version": 1.0}))
    options = {"base_dir": str(folder / "bins"), "save_mp_checkpoint_path": str(folder / "sharded")}
else:
    description, options = folder / "sharded/ds_inference_config.json", {}

model = deepspeed.init_inference(
    model, mp_size=2, dtype=torch.float16, replace_with_kernel_inject=True, checkpoint=str(description), **options
).module
report(logits=model(torch.arange(20, device=model.device)[None]).logits[0].tolist())
