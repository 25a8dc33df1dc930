"""A DeepSpeed script, unedited:  shardwise launch --num_gpus 2 examples/pipeline.py [MODEL]"""

import argparse
import os

import deepspeed
import torch
from transformers import pipeline

parser = argparse.ArgumentParser()
parser.add_argument("model", nargs="?", default="openai-community/gpt2")
parser.add_argument("--local_rank", type=int, default=0)
arguments = parser.parse_args()
world_size = int(os.getenv("WORLD_SIZE", "1"))

generator = pipeline("text-generation", model=arguments.model, device=arguments.local_rank)
generator.model = deepspeed.init_inference(
    generator.model, mp_size=world_size, dtype=torch.half, replace_method="auto", replace_with_kernel_inject=True
)
text = generator("DeepSpeed is", do_sample=True, min_length=50, max_new_tokens=60)
if torch.distributed.get_rank() == 0:
    print(text)
