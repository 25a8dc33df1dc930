"""The scripts of DeepSpeed's tutorial and bug reports: infer.py MODEL."""

import copy
import os
import sys

import deepspeed
import torch
from transformers import pipeline

from processes import report

local_rank = int(os.getenv("LOCAL_RANK", "0"))
world_size = int(os.getenv("WORLD_SIZE", "1"))

variants = {"half": {"dtype": torch.half, "replace_with_kernel_inject": True}, "float": {"dtype": torch.float}}
# Both are made first, because a pipeline ignores its device once torch.distributed is initialised.
device = -1 if os.getenv("DS_ACCELERATOR") else local_rank
generators = [pipeline("text-generation", model=sys.argv[1], device=device) for _ in variants]

for generator, (name, options) in zip(generators, variants.items(), strict=True):
    original = copy.deepcopy(generator.model)
    generator.model = deepspeed.init_inference(generator.model, mp_size=world_size, replace_method="auto", **options)
    text = generator("DeepSpeed is", do_sample=True, min_length=50, max_new_tokens=60)
    if torch.distributed.get_rank() == 0:
        print(text)

    ids = torch.arange(100, device=generator.model.device)[None]
    with torch.no_grad():
        exact = original.to(ids.device)(ids).logits
        errors = [
            (model(ids).logits - exact).abs().max() / exact.abs().max() for model in (generator.model, original.half())
        ]
    report(**{name: {"text": text[0]["generated_text"], "error": errors[0].item(), "half_error": errors[1].item()}})
