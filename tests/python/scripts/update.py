"""Updates weights, sleeps and wakes, as one rank of two."""

import os
import sys

import torch
import transformers
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import shardwise
from processes import failure_of, report

old_folder, new_folder, device, pp = sys.argv[1:]
rank, prompt, norm = int(os.environ["RANK"]), [130, *range(1, 9)], "model.norm.weight"
torch.distributed.init_process_group("gloo")
old, new = (transformers.AutoModelForCausalLM.from_pretrained(each).to(device) for each in (old_folder, new_folder))
shard = DTensor.from_local(torch.ones(16), DeviceMesh("cpu", [0, 1]), [Shard(0)])


def bits():
    return model.logits(prompt).tobytes().hex()


with shardwise.load(old_folder, device=device, pp=int(pp), reproducible=True, timeout=60) as model:
    report(
        one_bad=failure_of(lambda: model.update_weights({norm: torch.ones(32 + rank)})),
        other_names=failure_of(lambda: model.update_weights([list(new.named_parameters())[rank]])),
        other_values=failure_of(lambda: model.update_weights({norm: torch.ones(32) + rank})),
        shard=failure_of(lambda: model.update_weights({norm: shard})),
        refused=bits(),
    )
    tokens = model.generate(prompt, max_new_tokens=40).token_ids
    earlier = model.stream(prompt, max_new_tokens=40)
    model.update_weights(torch.nn.parallel.DistributedDataParallel(new))
    report(earlier_request_kept_the_old_weights=[token for part in earlier for token in part.token_ids] == tokens)
    report(updated=bits())
    model.sleep()
    report(asleep=failure_of(bits))
    model.wake()
    report(woken=bits())
    model.sleep(keep_weights=False)
    model.update_weights(old)
    report(refilled=bits())
