"""T5 with the policy of DeepSpeed's tutorial."""

import copy
import os
import sys

import deepspeed
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Block

from processes import report
from reference import error

torch.set_num_threads(1)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
whole = copy.deepcopy(model)
engine = deepspeed.init_inference(
    model,
    tensor_parallel={"tp_size": int(os.environ["WORLD_SIZE"])},
    dtype=torch.float,
    injection_policy={T5Block: ("SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo")},
)
texts = ["translate English to German: The house is wonderful.", "translate English to French: Thank you."]
inputs = tokenizer(texts, padding=True, return_tensors="pt").to(engine.device)
options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
ours, theirs = (each.generate(**inputs, **options) for each in (engine, whole.to(engine.device)))
report(
    texts=tokenizer.batch_decode(ours.sequences, skip_special_tokens=True),
    same_tokens=torch.equal(ours.sequences, theirs.sequences),
    error=float(error(torch.stack(ours.logits), torch.stack(theirs.logits))),
)
