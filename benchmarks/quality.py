"""What quantisation costs a model's predictions, beside roundings that are simulated in PyTorch."""

import argparse
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import shardwise
from shardwise.verify.rounded_inputs import round_rows, round_spans

Predict = Callable[[list[int]], torch.Tensor]


def matrices(model: Any) -> Iterator[tuple[torch.nn.Module, torch.Tensor]]:
    """The layers' products, each with its weight as [outputs, inputs]."""
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | transformers.pytorch_utils.Conv1D):
            yield module, module.weight if isinstance(module, torch.nn.Linear) else module.weight.t()


def round_to_nearest(model: Any) -> None:
    """Groups of 32 whose largest value becomes -8, as in llama.cpp's Q4_0. The token table and the head stay exact."""
    for _, weight in matrices(model):
        groups = weight.reshape(-1, 32)
        step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
        weight.copy_(((groups / step).nan_to_num().round().clamp(-8, 7) * step.half()).view(weight.shape))


def multiply_in_fp8(model: Any) -> None:
    """As fp8 tensor cores do with quantize="fp8". The token table and the head stay exact."""
    for module, weight in matrices(model):
        weight.copy_(torch.cat([round_rows(group, by_power_of_two=False) for group in weight.split(128, dim=1)], dim=1))
        module.register_forward_pre_hook(lambda _, inputs: (round_rows(inputs[0]),))


def multiply_in_bytes(model: Any) -> None:
    """As VNNI does with quantize="int8" in a 16-bit model, but for the weights, which stay exact."""
    for module, _ in matrices(model):
        module.register_forward_pre_hook(lambda _, inputs: (round_spans(inputs[0], 64),))


def through_transformers(name: str, change: Callable[[Any], None] | None = None) -> Predict:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    if change:
        change(model)
    return lambda ids: model(torch.tensor([ids])).logits[0]


def through_shardwise(name: str, **options: Any) -> Predict:
    model = shardwise.load(name, **options)
    return lambda ids: torch.tensor(model.logits(ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="English, whose paragraphs may be wrapped")
    parser.add_argument("--windows", type=int, default=20)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--checkpoint", action="append", default=[], help="a quantised copy of the model")
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--kv-cache-dtype", help="measure this cache, in place of quantised weights")
    flags = parser.parse_args()
    text = re.sub(r"(?<!\n)\n(?!\n)", " ", flags.text.read_text(encoding="utf-8"))
    ids = transformers.AutoTokenizer.from_pretrained(flags.model)(text, verbose=False).input_ids
    if len(ids) < (tokens := flags.windows * flags.window_tokens):
        parser.error(f"{flags.text} has {len(ids)} tokens; give a text of {tokens} or more")

    torch.set_grad_enabled(False)
    placed = {"device": flags.device, "dtype": flags.dtype}
    engines = {"float32": through_transformers(flags.model)}
    if cache := flags.kv_cache_dtype:
        engines["usual cache"] = through_shardwise(flags.model, **placed)
        engines[f"{cache} cache"] = through_shardwise(flags.model, kv_cache_dtype=cache, **placed)
    else:
        engines["plain int4"] = through_transformers(flags.model, round_to_nearest)
        engines["fp8 products"] = through_transformers(flags.model, multiply_in_fp8)
        engines["byte inputs"] = through_transformers(flags.model, multiply_in_bytes)
        for quantize in ("int8", "int4", "fp8"):
            engines[quantize] = through_shardwise(flags.model, quantize=quantize, **placed)
    for checkpoint in flags.checkpoint:
        engines[checkpoint] = through_shardwise(checkpoint, kv_cache_dtype=cache, **placed)
    totals = {name: torch.zeros(2, dtype=torch.float64) for name in engines}
    for window in torch.tensor(ids[:tokens]).view(flags.windows, -1):
        logs = {name: predict(window[:-1].tolist()).log_softmax(1) for name, predict in engines.items()}
        for name, own in logs.items():
            divergence = (logs["float32"].exp() * (logs["float32"] - own)).sum(1).mean()
            totals[name] += torch.stack([-own.gather(1, window[1:, None]).mean(), divergence]) / flags.windows
    for name, (loss, divergence) in totals.items():
        change = (loss - totals["float32"][0]).exp() - 1
        print(f"{name:12}  perplexity {loss.exp():.3f} ({change:+.2%})  KL {divergence:.5f}")


if __name__ == "__main__":
    main()
