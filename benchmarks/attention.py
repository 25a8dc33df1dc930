"""Attention at long contexts, in a model that has real heads and next to no weights."""

import argparse
import functools
import math
import random
import statistics
import time
from collections.abc import Callable

import torch
from probes import step_seconds
from torch.autograd import DeviceType
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from shardwise import _core, devices
from shardwise.bench.ceilings import Gauge
from shardwise.bench.engines.own import load_random
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe
from shardwise.families.blocks import changed, mlp
from shardwise.model import Model

_NEW_TOKENS = 65
_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention": SDPBackend.FLASH_ATTENTION}


def kernel_seconds(action: Callable[[], object], name: str = "") -> float:
    """The GPU's time in kernels with this in their names. One that starts early counts from the last one's end."""
    time.sleep(0.3)  # The card slows down after a while at full power, so each starts from rest.
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        action()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    total = last = 0.0
    for event in sorted(events, key=lambda event: event.time_range.start):
        if name in event.name:
            total += max(event.time_range.end - max(event.time_range.start, last), 0)
        last = max(last, event.time_range.end)
    return total / 1e6


def peer_seconds(spec: _core.ModelSpec, tokens: int, backend: SDPBackend) -> float:
    """PyTorch's causal attention, once for each layer. Infinite if that back end lacks these heads."""
    block = spec.attentions[0]
    query, key, value = (
        torch.randn(1, heads, tokens, block.head_dim, dtype=torch.float16, device="cuda")
        for heads in (block.heads, block.kv_heads, block.kv_heads)
    )

    def attend() -> None:
        with sdpa_kernel(backend):
            for _ in spec.layers:
                torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    try:
        attend()
    except RuntimeError:
        return math.inf
    return statistics.median(kernel_seconds(attend) for _ in range(3))


def measure_prefill(shape: str, model: Model, spec: _core.ModelSpec, tokens: int) -> None:
    block = spec.attentions[0]
    prompt = random.Random(0).choices(range(spec.vocabulary), k=tokens)
    action = functools.partial(model.generate, prompt, max_new_tokens=1)
    ours = statistics.median(kernel_seconds(action, "attention_kernel") for _ in range(3))
    theirs, peer = min((peer_seconds(spec, tokens, backend), name) for name, backend in _PEERS.items())
    teraflop = 2 * tokens**2 * block.heads * block.head_dim * len(spec.layers) / 1e12
    print(
        f"{shape}, prefill with heads of {block.head_dim}: {teraflop / ours:.0f} TFLOP/s, "
        f"{theirs / ours:.2f} of {peer}'s {teraflop / theirs:.0f}"
    )


def cached_values(block: _core.AttentionSpec | _core.LatentAttentionSpec) -> int:
    """For one token in one layer."""
    if isinstance(block, _core.LatentAttentionSpec):
        return block.latent + 2 * len(block.rotary.frequencies)
    return 2 * block.kv_heads * block.head_dim


def measure(shape: str, flags: argparse.Namespace) -> None:
    tokens, batches = flags.tokens, flags.batch or [1]
    _, spec = describe(make_config(*SHAPES[shape]))
    block = spec.latent_attentions[0] if spec.latent_attentions else changed(spec.attentions[0], window=0)
    spec.hidden = spec.embedding = 16
    spec.vocabulary = 1024  # Few distinct keys would spare the card some power.
    spec.context = tokens + _NEW_TOKENS
    spec.layers = [[block, mlp(16, _core.Activation.RELU)]] * (flags.layers or len(spec.layers))
    options = devices.engine_options(device=flags.device, kv_cache_dtype=flags.kv_cache_dtype)
    if options.devices.on_gpu:
        options.max_batched_tokens = max(batches) * tokens  # So that all prompts start to decode together.
    element_bytes = 1 if options.cache_format == _core.CacheFormat.fp8 else 2
    gauge = Gauge(options.devices, _core.host_cores())
    with load_random(spec, options, "float16") as model:
        for batch in batches:
            times = []
            for _ in range(flags.repeats):
                times.append(
                    step_seconds(model, batch, tokens, _NEW_TOKENS) - step_seconds(model, batch, 1, _NEW_TOKENS)
                )
                gauge.sample()
            cache = element_bytes * len(spec.layers) * cached_values(block) * tokens * batch
            rate, ceiling = cache / statistics.median(times), gauge.take().read_bytes_per_second
            print(f"{shape}, decode at batch {batch}: {rate / 1e9:.1f} GB/s, {rate / ceiling:.0%} of the read ceiling")
        if options.devices.on_gpu and isinstance(block, _core.AttentionSpec):
            measure_prefill(shape, model, spec, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--layers", type=int, help="more than the shape's, to outgrow a large last-level cache")
    parser.add_argument("--batch", type=int, action="append", help="may be repeated")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--kv-cache-dtype")
    flags = parser.parse_args()
    for shape in flags.shapes:
        measure(shape, flags)


if __name__ == "__main__":
    main()
