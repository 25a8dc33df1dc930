"""All that ranks do together, each with a seed of its own: process_group.py FOLDER, which holds the models."""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import shardwise
from processes import failure_of, report
from reference import Reference, assert_matches, build_model, decode, error

folder = Path(sys.argv[1])
shardwise.init_distributed()
rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
device = shardwise.get_accelerator().device_name()
theirs = Reference(build_model("llama"), folder / "llama")
torch.set_grad_enabled(False)

# The engine's own interface.
model = shardwise.load(theirs.folder, device=device, timeout=60)
assert_matches(model, theirs)
assert len(model.memory()) == 1
report(summary=repr(model), weights=model.memory()[0].weights)
report(sampled=model.generate([5, 9], do_sample=True, seed=rank, max_new_tokens=20, top_logprobs=2).token_ids)
report(stopped=model.generate([5], do_sample=True, eos_token_id=list(range(0, 131, 4))).token_ids)
report(other_prompt=failure_of(lambda: model.generate([5, rank], max_new_tokens=3)))
report(other_option=failure_of(lambda: model.generate([5], max_new_tokens=3 + rank)))
stream = model.stream([5], max_new_tokens=200)
for _ in range(1 + 3 * rank):
    next(stream, None)
stream.close()
assert_matches(model, theirs)
bits = decode(model, [theirs.prompt(9)], 4)[0][1]
model.save(folder / f"saved-{size}")
report(other_folder=failure_of(lambda: model.save(folder / f"apart-{rank}")))
with shardwise.load(folder / f"saved-{size}", device=device, timeout=60) as again:
    assert np.array_equal(decode(again, [theirs.prompt(9)], 4)[0][1], bits)
np.save(folder / f"bits-{size}-{rank}.npy", bits)

report(other_dtype=failure_of(lambda: shardwise.load(theirs.folder, device=device, dtype=["float16", None][rank > 0])))
report(
    other_cache=failure_of(lambda: shardwise.load(theirs.folder, device=device, kv_cache_dtype=["fp8", None][rank > 0]))
)
report(other_weights=failure_of(lambda: shardwise.load(folder / ["llama", "retrained"][rank > 0], device=device)))
report(one_fails=failure_of(lambda: shardwise.load(folder / ["llama", ""][rank == 1], device=device)))
with shardwise.load(theirs.folder, device=device, kv_cache_bytes=[60_000, 10**9][rank > 0]) as small:
    assert len({tuple(out.token_ids) for out in small.generate([theirs.prompt(100)] * 8, max_new_tokens=60)}) == 1

# DeepSpeed's interface.
options = {"tensor_parallel": {"tp_size": size}, "timeout": 60}
engine = shardwise.init_inference(copy.deepcopy(theirs.model), **options)
inputs = theirs.batch([9, 4], device=engine.device)
ours, expected = (m(**theirs.batch([70]), output_hidden_states=True) for m in (engine, theirs.model))
report(
    errors=[
        float(error(a, b))
        for a, b in zip((ours.logits, *ours.hidden_states), (expected.logits, *expected.hidden_states), strict=True)
    ]
)
assert torch.equal(engine.get_input_embeddings()(torch.arange(131)).cpu(), theirs.model.model.embed_tokens.weight)
beams = {"num_beams": 3, "max_new_tokens": 10, "pad_token_id": 0}
assert engine.generate(**inputs, **beams).tolist() == theirs.model.generate(**theirs.batch([9, 4]), **beams).tolist()

torch.manual_seed(rank)
sampling = {"do_sample": True, "max_new_tokens": 20, "pad_token_id": 0}
report(fast=engine.generate(**inputs, **sampling).tolist())
slow = engine.generate(
    **theirs.batch([9], device=engine.device), **sampling, output_logits=True, return_dict_in_generate=True
)
step_error = error(torch.cat(slow.logits), theirs.logits(slow.sequences[0, :-1].tolist())[8:])
report(slow=slow.sequences.tolist(), step_error=float(step_error), own_draw=torch.rand(1).item())
report(ended=engine.generate(**inputs, **sampling, eos_token_id=list(range(0, 131, 4)), typical_p=0.9).tolist())
impatient = transformers.StoppingCriteriaList([transformers.MaxTimeCriteria(0)] if rank == 1 else [])
report(interrupted=engine.generate(**inputs, **sampling, stopping_criteria=impatient).tolist())
report(other_ids=failure_of(lambda: engine(torch.tensor([[rank, 1]]))))

unlike = transformers.AutoModelForCausalLM.from_config(theirs.model.config)
report(unseeded=failure_of(lambda: shardwise.init_inference(unlike, **options)))
assert unlike(torch.tensor([[1]])).logits.isfinite().all()
