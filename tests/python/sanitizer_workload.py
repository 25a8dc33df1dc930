"""Launches every CUDA kernel at awkward sizes, for compute-sanitizer to watch. It needs no PyTorch.

With no arguments it lists the models. With a tool's name and a model's number it runs that one.
"""

import os
import sys

from shardwise import _core, devices
from shardwise.bench.engines.own import load_random
from shardwise.families.family import make_spec

ROTARY = {"rotary_frequencies": [1.0, 0.1, 0.01]}
GATED = {"gated_mlp": True, "norm": _core.NormKind.RMS, "norm_bias": False, **ROTARY}
PARALLEL = {"block": _core.BlockLayout.PARALLEL, "rotary_layout": _core.RotaryLayout.INTERLEAVED, **ROTARY}
POST_NORM = {
    "norm_placement": _core.NormPlacement.AFTER,
    "final_norm": False,
    "embedding": 24,
    "learned_positions": True,
}
BIASED = {"qkv_bias": True, "attention_out_bias": True, "mlp_bias": True, "head_bias": True}
INT4 = {"quantization": _core.WeightFormat.int4}
EXPERTS = {"experts": 5, "top_k_experts": 2, "expert_mlp": 90}
CAPPED = {"head_norms": True, "output_norms": True, "score_cap": 5, "logit_cap": 5, "token_types": 2}

HOST = {"SHARDWISE_GPU_TRANSPORT": "host"}
AMPERE = {"SHARDWISE_GPU_KERNELS": "sm_80"}
PASCAL = {"SHARDWISE_GPU_KERNELS": "sm_60"}

# dtype, options, variables, spec
MODELS = [
    ("float16", {}, {}, {"heads": 10, "kv_heads": 1, "head_dim": 20, **GATED}),
    ("bfloat16", {"tp": 2}, {}, {"heads": 2, "head_dim": 128, "hidden": 2100, **PARALLEL, **BIASED}),
    ("float16", {"tp": 3}, HOST | AMPERE, {"heads": 3, "head_dim": 80, "alibi_slopes": [0.5, 0.2, 0.1], **POST_NORM}),
    ("float16", {}, {}, {"heads": 1, "head_dim": 256, "embedding_norm": True}),
    ("float32", {"tp": 2}, {}, {"heads": 3, "head_dim": 40, **GATED, **BIASED}),
    ("float16", {"reproducible": True}, {}, {"heads": 2, "head_dim": 160, "hidden": 1700, "mlp": 2500, **GATED}),
    ("bfloat16", {}, PASCAL, {"heads": 1, "head_dim": 40, "mlp": 900, **BIASED}),
    ("float16", {"reproducible": True}, AMPERE, {"heads": 1, "head_dim": 16, "mlp": 1100, **GATED}),
    ("float16", {"tp": 2}, {}, {"heads": 3, "head_dim": 40, **INT4, **PARALLEL, **BIASED}),
    ("bfloat16", {}, PASCAL, {"heads": 1, "head_dim": 16, "quantization": _core.WeightFormat.int8, **GATED}),
    ("float16", {"reproducible": True, "tp": 2}, {}, {"heads": 2, "head_dim": 24, **EXPERTS, **GATED}),
    ("bfloat16", {}, {}, {"heads": 2, "head_dim": 40, **CAPPED, **GATED}),
]


def main(tool, index):
    dtype, changes, variables, fields = MODELS[index]
    os.environ.update(variables)
    layers = [_core.LayerSpec(0.1), _core.LayerSpec(0.1, 70, "experts" in fields)]
    usual = {"hidden": 72, "vocabulary": 5003, "context": 400, "mlp": 150, "activation": _core.Activation.GELU}
    options = devices.engine_options(device="cuda:0", timeout=60, **changes)
    # Keep to steps that use only our kernels: initcheck misses the bulk stores of cuBLASLt's, and racecheck reports
    # their copies within a cluster.
    if tool in ("initcheck", "racecheck") and variables != PASCAL and not options.devices.reproducible:
        options.max_batched_tokens = 8 if dtype == "float32" else 32 if variables or tool == "initcheck" else 256
    with load_random(make_spec(layers=layers, **usual | fields), options, dtype) as model:
        model.logits(range(70), positions=[0, 69])
        model.generate([range(260), [1]], max_new_tokens=3, min_new_tokens=2, eos_token_id=4, top_logprobs=2)
        for batch in (1, 9, 17, 33) if index == 0 else (1, 5):
            model.generate([[7]] * batch, max_new_tokens=2)
        for filters in ({"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}, {"top_p": 0.5}) if index == 0 else ():
            model.generate([3, 4], max_new_tokens=1, do_sample=True, **filters)
        shifted, scored = _core.RequestSpec(), _core.RequestSpec()
        shifted.prompt, shifted.max_new_tokens, shifted.logprobs, shifted.logit_bias = [3], 4, True, {3: 9, 5002: 1}
        shifted.sampling.frequency_penalty = 1
        scored.prompt, scored.scored_positions, scored.logprobs = [3, 5002], [0], True
        for ticket in model._engine.submit([shifted, scored]) if index == 0 else ():
            ticket.result()
        print(dtype, model, flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*range(len(MODELS)))
    else:
        main(sys.argv[1], int(sys.argv[2]))
