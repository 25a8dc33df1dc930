"""Attention at long contexts, in a model that has real heads and next to no weights."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise import _core, devices
from shardwise.bench.ceilings import Gauge
from shardwise.bench.engines.own import load_random
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.families import describe
from shardwise.families.blocks import changed, mlp
from shardwise.model import Model

_STEPS = 64


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def step_seconds(model: Model, batch: int, tokens: int) -> float:
    """From the last prompt's first token on, which keeps a slow prefill's noise out."""
    requests = [_core.RequestSpec() for _ in range(batch)]
    for request in requests:
        request.prompt, request.max_new_tokens = [1] * tokens, _STEPS + 1
    tickets = model._engine.submit(requests)
    early = len(tickets[-1].next().tokens)
    return seconds(tickets[-1].result) / (_STEPS + 1 - early)


def flash_seconds(spec: _core.ModelSpec, tokens: int) -> float:
    """PyTorch's causal flash attention on the GPU, once for each layer."""
    block = spec.attentions[0]
    query, key, value = (
        torch.randn(1, heads, tokens, block.head_dim, dtype=torch.float16, device="cuda")
        for heads in (block.heads, block.kv_heads, block.kv_heads)
    )

    def attend() -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for _ in spec.layers:
                torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        torch.cuda.synchronize()

    return statistics.median(seconds(attend) for _ in range(5))


def cached_values(block: _core.AttentionSpec | _core.LatentAttentionSpec) -> int:
    """For one token in one layer."""
    if isinstance(block, _core.LatentAttentionSpec):
        return block.latent + 2 * len(block.rotary.frequencies)
    return 2 * block.kv_heads * block.head_dim


def measure(shape: str, flags: argparse.Namespace) -> None:
    tokens, batches = flags.tokens, flags.batch or [1]
    _, spec = describe(make_config(*SHAPES[shape]))
    block = spec.latent_attentions[0] if spec.latent_attentions else changed(spec.attentions[0], window=0)
    spec.hidden = spec.embedding = spec.vocabulary = 16
    spec.context, spec.layers = tokens + _STEPS + 1, [[block, mlp(16, _core.Activation.RELU)]] * len(spec.layers)
    options = devices.engine_options(device=flags.device, kv_cache_dtype=flags.kv_cache_dtype)
    if options.devices.on_gpu:
        options.max_batched_tokens = max(batches) * tokens  # So that all prompts start to decode together.
    element_bytes = 1 if options.cache_format == _core.CacheFormat.fp8 else 2
    gauge = Gauge(options.devices, _core.host_cores())
    with load_random(spec, options, "float16") as model:
        for batch in batches:
            times = []
            for _ in range(flags.repeats):
                times.append(step_seconds(model, batch, tokens) - step_seconds(model, batch, 1))
                gauge.sample()
            cache = element_bytes * len(spec.layers) * cached_values(block) * tokens * batch
            rate, ceiling = cache / statistics.median(times), gauge.take().read_bytes_per_second
            print(f"{shape}, decode at batch {batch}: {rate / 1e9:.1f} GB/s, {rate / ceiling:.0%} of the read ceiling")
        if options.devices.on_gpu and isinstance(block, _core.AttentionSpec):
            prompt = [position % spec.vocabulary for position in range(tokens)]
            ours = statistics.median(seconds(lambda: model.generate(prompt, max_new_tokens=1)) for _ in range(5))
            teraflop = 2 * tokens**2 * block.heads * block.head_dim * len(spec.layers) / 1e12
            theirs = teraflop / flash_seconds(spec, tokens)
            print(
                f"{shape}, prefill with heads of {block.head_dim}: {teraflop / ours:.0f} TFLOP/s; PyTorch {theirs:.0f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--batch", type=int, action="append", help="may be repeated")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--kv-cache-dtype")
    flags = parser.parse_args()
    for shape in flags.shapes:
        measure(shape, flags)


if __name__ == "__main__":
    main()
