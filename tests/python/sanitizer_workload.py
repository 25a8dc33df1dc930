"""Launches every CUDA kernel at awkward sizes, for compute-sanitizer to watch. It needs no PyTorch."""

import os

from shardwise import _core, devices
from shardwise.bench.run import load_random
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

# dtype, ranks, transport, spec
MODELS = [
    ("float16", 1, "", {"heads": 10, "kv_heads": 1, "head_dim": 20, **GATED}),
    ("bfloat16", 2, "", {"heads": 2, "head_dim": 128, "hidden": 2100, **PARALLEL, **BIASED}),
    ("float16", 3, "host", {"heads": 3, "head_dim": 80, "alibi_slopes": [0.5, 0.2, 0.1], **POST_NORM}),
    ("float16", 1, "", {"heads": 1, "head_dim": 256, "embedding_norm": True}),
    ("float32", 2, "", {"heads": 3, "head_dim": 40, **GATED, **BIASED}),
]


def main():
    for dtype, tp, transport, fields in MODELS:
        os.environ["SHARDWISE_GPU_TRANSPORT"] = transport
        layers = [_core.LayerSpec(0.1), _core.LayerSpec(0.1, 70)]
        usual = {
            "hidden": 72,
            "vocabulary": 5003,
            "context": 400,
            "mlp": 150,
            "activation": _core.Activation.GELU,
        }
        spec = make_spec(layers=layers, **usual | fields)
        with load_random(spec, devices.engine_options(device="cuda:0", tp=tp, timeout=60), dtype) as model:
            model.logits(range(70), positions=[0, 69])
            model.generate([range(300), [1]], max_new_tokens=3, min_new_tokens=2, eos_token_id=4, top_logprobs=2)
            for batch in (1, 11, 19, 35):
                model.generate([[7]] * batch, max_new_tokens=2)
            for options in ({"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}, {"top_p": 0.5}):
                model.generate([3, 4], max_new_tokens=2, do_sample=True, **options)
            print(dtype, model, flush=True)


if __name__ == "__main__":
    main()
