"""Wraps a model with every optimisation off: ask_for_nothing.py MODEL."""

import sys

import deepspeed
import torch
from transformers import AutoModelForCausalLM

from processes import report

device = deepspeed.get_accelerator().device_name(deepspeed.comm.get_local_rank())
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float16).to(device)
ids = torch.randint(model.config.vocab_size, (1, 1024), device=device)
before = {name: value.clone() for name, value in model.state_dict().items()} | {"logits": model(ids).logits}

deepspeed.init_inference(
    model,
    dtype=torch.float16,
    tensor_parallel={"tp_size": 1},
    zero={"stage": 0},
    quant={"enabled": False},
    replace_with_kernel_inject=False,
    enable_cuda_graph=False,
)
after = model.state_dict() | {"logits": model(ids).logits}
report(changed=[name for name in before if not torch.equal(before[name], after[name])], compared=len(before))
