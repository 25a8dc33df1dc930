"""Launches every CUDA kernel at awkward sizes, for compute-sanitizer to watch. It needs no PyTorch.

With no arguments it lists the models. With a tool's name and a model's number it runs that one.
"""

import os
import sys

from shardwise import _core, devices, grammar
from shardwise.bench.engines.own import load_random
from shardwise.checkpoints.random import add_random_adapters, random_tensors
from shardwise.families.blocks import attention, changed, make_spec, mlp, moe, parallel

ROTARY = changed(_core.RotarySpec(), frequencies=[1.0, 0.1, 0.01])
POST_NORM = {
    "norm_placement": _core.NormPlacement.AFTER,
    "final_norm": False,
    "embedding": 24,
    "learned_positions": True,
}
CAPPED = {"output_norms": True, "logit_cap": 5, "token_types": 2}
INT8, INT4, FP8 = ({"quantization": _core.WeightFormat[name]} for name in ("int8", "int4", "fp8"))


def small_model(heads, head_dim, *, kind="plain", width=150, bias=False, of_attention=(), **fields):
    """Two layers, of which the second has a window."""
    gated = kind in ("gated", "experts")
    layout = _core.RotaryLayout.HALVES if gated else _core.RotaryLayout.INTERLEAVED
    rotary = {} if kind == "plain" else {"rotary": changed(ROTARY, layout=layout)}
    attend = attention(heads, head_dim, bias=bias, scale=0.1, **rotary, **dict(of_attention))
    feed = mlp(width, _core.Activation.GELU, gated=gated, bias=bias)
    last = moe(changed(feed, width=90), experts=5, top_k=2) if kind == "experts" else feed
    layers = [[attend, feed], [changed(attend, window=70), last]]
    if kind == "parallel":
        layers = [[parallel(*layer, shares_norm=False)] for layer in layers]
    norms = {"norm": _core.NormKind.RMS, "norm_bias": False} if gated else {}
    return make_spec(
        layers=layers, **{"hidden": 72, "vocabulary": 5003, "context": 400, "head_bias": bias} | norms | fields
    )


def recent_model(**fields):
    """The blocks and options that small_model lacks."""
    gated, sigmoid = mlp(90, _core.Activation.SILU, gated=True), _core.RouterScore.SIGMOID
    latent = changed(_core.LatentAttentionSpec(), heads=5, query_rank=24, latent=40, key_dim=20, value_dim=12)
    delta = changed(_core.ScanSpec(), heads=6, key_heads=3, key_dim=20, value_dim=72, taps=4)
    mamba = changed(delta, rule=_core.ScanRule.MAMBA2, key_dim=130, value_dim=12, conv_bias=True)
    wide = attention(2, 264, rotary=ROTARY, head_norms=True, value_norm=True, values_from_keys=True, gated=True)
    sunk = attention(4, 16, kv_heads=1, sinks=True, window=50, chunked=True, head_norms=True, norms_span_heads=True)
    grouped = changed(_core.RouterSpec(), score=sigmoid, choice_bias=True, groups=3, top_groups=2)
    layers = [
        [changed(latent, rotary=ROTARY), moe(gated, experts=6, top_k=2, router=grouped, shared_width=50, latent=40)],
        [delta, moe(changed(gated, bias=True, gate_limit=1), experts=5, top_k=2)],
        [mamba, changed(_core.LayerInputSpec(), width=20)],
        [changed(_core.ShortConvSpec(), taps=3), moe(gated, experts=5, top_k=2, shared_width=50, gates_shared=True)],
        [wide],
        [changed(wide, kv_distance=1)],
        [sunk],
    ]
    sizes = {"hidden": 72, "vocabulary": 503, "context": 400, "layer_scales": True, "branch_scale": 0.5}
    return make_spec(layers=layers, norm=_core.NormKind.RMS, norm_bias=False, **sizes | fields)


def sparse_model(mixing, **fields):
    """Sparse attention of each kind, n-grams and a scan that decays by channel, on several streams."""
    gated = mlp(90, _core.Activation.SILU, gated=True)
    indexer = changed(_core.IndexerSpec(), top_k=70, ratio=3, heads=9, head_dim=20, weighs_heads=True)
    latent = changed(_core.LatentAttentionSpec(), heads=5, query_rank=24, latent=40, key_dim=20, value_dim=12)
    pooling = {"ratio": 4, "pooling": _core.KeyPooling.OVERLAPPING}
    sizes = {"heads": 4, "head_dim": 32, "query_rank": 24, "groups": 2, "group_rank": 20, "window": 50}
    pooled = changed(_core.CompressedAttentionSpec(), rotary=ROTARY, **sizes, **pooling)
    ngrams = changed(_core.NgramSpec(), multipliers=[3, 5, 7], sizes=[11, 13], table_rows=24, head_dim=20, taps=4)
    delta = changed(_core.ScanSpec(), heads=3, key_heads=3, key_dim=20, value_dim=20, taps=4, gate_rank=20)
    by_token = changed(_core.RouterSpec(), score=_core.RouterScore.SQRT_SOFTPLUS, by_token=True)
    layers = [
        [*[ngrams] * (mixing == "GATED"), attention(4, 40, kv_heads=2, rotary=ROTARY, indexer=indexer), gated],
        [changed(latent, rotary=ROTARY, indexer=changed(indexer, ratio=1)), gated],
        [
            changed(pooled, indexer=changed(indexer, top_k=9, head_dim=32, **pooling)),
            moe(gated, experts=5, top_k=2, router=by_token),
        ],
        [delta, gated],
    ]
    streams = changed(_core.StreamsSpec(), count=3, mixing=_core.StreamMixing[mixing], gate_rank=20, iterations=2)
    fields = {"hidden": 80, "vocabulary": 503, "context": 400, "streams": streams} | fields
    fields |= {"input_norms": False, "final_norm": False} if mixing == "GATED" else {}
    return make_spec(layers=layers, norm=_core.NormKind.RMS, norm_bias=False, **fields)


def adapted(spec):
    """With LoRA adapters of one chunk and of two."""
    add_random_adapters(spec, [5, 20])
    return spec


HOST = {"SHARDWISE_GPU_TRANSPORT": "host"}
AMPERE = {"SHARDWISE_GPU_KERNELS": "sm_80"}
FP8_CACHE = {"kv_cache_dtype": "fp8"}
PASCAL = {"SHARDWISE_GPU_KERNELS": "sm_60"}
OFFLOAD = {"offload": True}
FEW_ON_CPU = {"SHARDWISE_OFFLOAD_ROWS": "4"}

# dtype, options, variables, spec
MODELS = [
    ("float16", {}, {}, small_model(10, 20, kind="gated", of_attention={"kv_heads": 1})),
    ("bfloat16", {"tp": 2}, {}, small_model(2, 128, kind="parallel", bias=True, hidden=2100)),
    (
        "float16",
        {"tp": 3},
        HOST | AMPERE,
        small_model(3, 80, of_attention={"alibi_slopes": [0.5, 0.2, 0.1]}, **POST_NORM),
    ),
    ("float16", {}, {}, small_model(1, 256, embedding_norm=True)),
    ("float32", {"tp": 2}, {}, small_model(3, 40, kind="gated", bias=True)),
    ("float16", {"reproducible": True}, {}, small_model(2, 160, kind="gated", width=2500, hidden=1700)),
    ("bfloat16", {}, PASCAL, small_model(1, 40, width=900, bias=True)),
    ("float16", {"reproducible": True}, AMPERE, small_model(1, 16, kind="gated", width=1100)),
    ("float16", {"tp": 2}, {}, small_model(3, 40, kind="parallel", bias=True, **INT4)),
    ("bfloat16", {}, PASCAL, small_model(1, 16, kind="gated", **INT8)),
    ("float16", {"reproducible": True, "tp": 2}, {}, small_model(2, 24, kind="experts")),
    ("bfloat16", {}, {}, small_model(2, 40, kind="gated", of_attention={"head_norms": True, "score_cap": 5}, **CAPPED)),
    ("float16", {"tp": 2, "pp": 2}, HOST, small_model(2, 32, kind="gated", width=2500, hidden=2100)),
    ("bfloat16", {}, {}, recent_model()),
    ("float16", {"reproducible": True, "tp": 2}, {}, recent_model(**INT8)),
    ("float32", {}, {}, recent_model()),
    ("float16", FP8_CACHE, {}, small_model(3, 80, kind="gated", of_attention={"kv_heads": 1})),
    ("bfloat16", FP8_CACHE, AMPERE, small_model(1, 160)),
    ("bfloat16", FP8_CACHE | {"reproducible": True}, {}, recent_model()),
    ("float32", FP8_CACHE, {}, small_model(2, 40, kind="gated")),
    ("float16", {"tp": 2}, {}, small_model(3, 40, kind="gated", width=1100, **FP8)),
    ("bfloat16", {"tp": 2}, {"SHARDWISE_GPU_KERNELS": "sm_89"}, small_model(2, 24, kind="experts", **FP8)),
    ("float16", {}, AMPERE, small_model(2, 40, kind="gated", width=2500, **INT4)),
    ("float16", {"tp": 2}, {}, adapted(small_model(3, 40, kind="gated", width=1100, **INT4))),
    ("bfloat16", {"reproducible": True}, {}, adapted(small_model(2, 24, kind="parallel", bias=True))),
    ("float32", {}, {}, adapted(recent_model())),
    ("bfloat16", {}, {}, sparse_model("GATED")),
    ("float16", FP8_CACHE | {"tp": 2}, {}, sparse_model("SINKHORN")),
    ("float32", FP8_CACHE, {}, sparse_model("GATED")),
    ("bfloat16", OFFLOAD, FEW_ON_CPU, small_model(2, 24, kind="experts")),
    ("float16", OFFLOAD, FEW_ON_CPU, small_model(3, 40, kind="gated", width=1100, **INT4)),
]


def heads(kind, **fields):
    """For DRAFTED, with a vocabulary of their own."""
    model = small_model(4, 20, kind="gated", of_attention={"kv_heads": 2}, hidden=80, vocabulary=301)
    own = {"model": model, "taps": [0, 1, 2], "own_head": True, "token_ids": list(range(5, 306))}
    return changed(_core.DraftSpec(), kind=_core.DraftKind[kind], **own | fields)


DRAFTED = small_model(6, 80, kind="gated", of_attention={"kv_heads": 2}, hidden=80)
DSPARK = {"block": 5, "anchor_drafts": True, "markov_rank": 16, "causal_layers": [False, True]}

# dtype, options, spec, drafter
SPECULATING = [
    ("float16", {}, DRAFTED, heads("EAGLE", tap_norm=_core.TapNorm.JOINT)),
    ("bfloat16", FP8_CACHE | {"tp": 2}, DRAFTED, heads("BLOCK", **DSPARK)),
    ("bfloat16", {}, recent_model(), changed(_core.DraftSpec(), model=recent_model())),
]


def speculate(tool, dtype, changes, spec, drafter):
    options = devices.engine_options(device="cuda:0", timeout=60, **changes)
    options.devices.dtype, options.max_batched_tokens = devices.parse_dtype(dtype), 32 if tool == "initcheck" else 256
    options.speculation.drafter, options.speculation.fixed_drafts = drafter, 3
    shapes = spec.required_tensors() | drafter.required_tensors(spec)
    engine = _core.Engine(spec, random_tensors(spec, options.devices.dtype, shapes), options)
    requests = [_core.RequestSpec() for _ in range(2)]
    for request, length in zip(requests, (252, 1), strict=True):
        request.prompt, request.max_new_tokens, request.sampling.temperature = list(range(length)), 14, 1
    assert sum(ticket.result().drafted_tokens for ticket in engine.submit(requests)) > 0
    engine.close()
    print(dtype, drafter.kind, flush=True)


def main(tool, index):
    dtype, changes, variables, spec = MODELS[index]
    os.environ.update(variables)
    options = devices.engine_options(device="cuda:0", timeout=60, **changes)
    if options.devices.offload:
        options.forced_offload = _core.ForcedOffload(0, 20_000)  # All that may leave the card, in small bands.
    # Keep to steps that use only our kernels: initcheck misses the bulk stores of cuBLASLt's, and racecheck reports
    # their copies within a cluster.
    if tool in ("initcheck", "racecheck") and variables != PASCAL and not options.devices.reproducible:
        options.max_batched_tokens = 8 if dtype == "float32" else 32 if variables or tool == "initcheck" else 256
    if tool == "initcheck" and spec.moes and dtype != "float32":
        options.max_batched_tokens = 16  # With more, experts take persistent_gemm, whose stores are bulk too.
    with load_random(spec, options, dtype) as model:
        model.logits(range(70), positions=[0, 69])
        model.generate([range(260), [1]], max_new_tokens=3, min_new_tokens=2, eos_token_id=4, top_logprobs=2)
        for batch in (1, 9, 17, 33) if index == 0 else (1, 5):
            model.generate([[7]] * batch, max_new_tokens=2)
        for filters in ({"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}, {"top_p": 0.5}) if index == 0 else ():
            model.generate([3, 4], max_new_tokens=1, do_sample=True, **filters)
        for length in (1, 40) if spec.adapter_names else ():
            own = [{"adapter": name} for name in (*spec.adapter_names, None)]
            model.generate([range(length)] * len(own), prompt_options=own, max_new_tokens=2)
        shifted, scored = _core.RequestSpec(), _core.RequestSpec()
        shifted.prompt, shifted.max_new_tokens, shifted.logprobs, shifted.logit_bias = [3], 4, True, {3: 9, 5002: 1}
        shifted.sampling.frequency_penalty = 1
        scored.prompt, scored.scored_positions, scored.logprobs = [3, 5002], [0], True
        for ticket in model._engine.submit([shifted, scored]) if index == 0 else ():
            ticket.result()
        masked = _core.RequestSpec()
        masked.prompt, masked.max_new_tokens, masked.end_tokens = [3], 3, [5002]
        masked.sampling.temperature, masked.sampling.top_k = 1, 20
        masked.constrain(grammar.Compiler([b"%d" % token for token in range(5003)], []).compile('start: "50"'))
        for ticket in model._engine.submit([masked]) if index < 2 else ():
            assert ticket.result().tokens[-1] == 5002
        print(dtype, model, flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*range(len(MODELS) + len(SPECULATING)))
    elif (number := int(sys.argv[2])) < len(MODELS):
        main(sys.argv[1], number)
    else:
        speculate(sys.argv[1], *SPECULATING[number - len(MODELS)])
