"""Four processes as two groups, chosen in each of the three ways."""

import types

import torch

import shardwise
from processes import failure_of, report
from reference import build_model, error

shardwise.init_distributed("nccl")
rank = torch.distributed.get_rank()
crosswise = [torch.distributed.new_group(ranks, backend="gloo") for ranks in ([0, 2], [1, 3])][rank % 2]
mpu = types.SimpleNamespace(get_model_parallel_group=lambda: crosswise)
for name, options, group in [
    ("size", {"tp_size": 2}, rank // 2),
    ("group", {"tp_group": crosswise}, rank % 2),
    ("mpu", {"mpu": mpu}, rank % 2),
]:
    engine, ids = shardwise.init_inference(build_model("gpt2"), tensor_parallel=options), torch.tensor([[group, 5]])
    report(**{name: float(error(engine(ids).logits, build_model("gpt2")(ids).logits))})
report(uneven=failure_of(lambda: shardwise.init_inference(build_model("gpt2"), tensor_parallel={"tp_size": 3})))
