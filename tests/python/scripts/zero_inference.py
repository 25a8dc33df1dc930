"""Generates under ZeRO stage 3, each rank for its own prompt: zero_inference.py HEAD=MODEL..."""

import sys

import deepspeed
import torch
import transformers
from transformers.deepspeed import HfDeepSpeedConfig

from processes import failure_of, report

CONFIG = {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}, "train_micro_batch_size_per_gpu": 1}

deepspeed.init_distributed()
rank, device = deepspeed.comm.get_rank(), deepspeed.get_accelerator().device_name(deepspeed.comm.get_local_rank())
ids = torch.tensor([[7 + rank, 50, 9, 100 - rank, 21][rank:]], device=device)
options = {"max_new_tokens": 6 + 5 * rank, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

for head, folder in (argument.split("=", 1) for argument in sys.argv[1:]):
    kind = getattr(transformers, f"AutoModelFor{head}")
    plain = kind.from_pretrained(folder).to(device)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if plain.config.is_encoder_decoder else {})
    logits, tokens = plain(**inputs).logits, plain.generate(ids, **options)

    held = HfDeepSpeedConfig(CONFIG)
    with deepspeed.zero.Init(config_dict_or_path=held.config):
        model = kind.from_pretrained(folder)
    table = model.get_input_embeddings().weight
    with deepspeed.zero.GatheredParameters(table, modifier_rank=1):
        table.data[3] = rank
    edited = table[3, 0].item()
    table.data = plain.get_input_embeddings().weight.detach().cpu() * (1 - rank)  # Only rank 0's values count.

    engine = deepspeed.initialize(model=model, config_params=CONFIG)[0]
    found = {
        "edited": edited,
        "error": ((engine(**inputs).logits - logits).abs().max() / logits.abs().max()).item(),
        "expected": tokens.tolist(),
        "synced": engine.module.generate(ids, synced_gpus=True, **options).tolist(),
        "alone": engine.module.generate(ids, **options).tolist() if rank else None,
    }
    report(**{head: found})
    engine.destroy()

report(
    unlike=failure_of(lambda: deepspeed.initialize(model=torch.nn.Linear(2, 2 + rank), config=CONFIG)),
    trainer=failure_of(lambda: transformers.integrations.deepspeed.HfTrainerDeepSpeedConfig(CONFIG)),
)
