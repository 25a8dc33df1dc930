"""No rank ever holds the whole model:  torchrun --nproc-per-node 2 examples/meta_model.py [MODEL]"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwise as deepspeed

parser = argparse.ArgumentParser()
parser.add_argument("model", nargs="?", default="openai-community/gpt2")
parser.add_argument("--local_rank", type=int)
name = parser.parse_args().model

with deepspeed.OnDevice(dtype=torch.float16, device="meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
engine = deepspeed.init_inference(
    model,
    tensor_parallel={"tp_size": deepspeed.comm.get_world_size()},
    dtype=torch.float16,
    replace_with_kernel_inject=True,
    checkpoint=name,
)

tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer("DeepSpeed is", return_tensors="pt").input_ids.to(engine.device)
output = engine.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40)
if deepspeed.comm.get_rank() == 0:
    print(tokenizer.decode(output[0]))
