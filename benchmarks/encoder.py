"""A forward pass of BERT-base with random weights, through init_inference and in eager transformers."""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers

import shardwise


def milliseconds(model: Any, batch: dict[str, torch.Tensor]) -> float:
    start = time.perf_counter()
    model(**batch).pooler_output.sum().item()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=50)
    flags = parser.parse_args()
    torch.set_grad_enabled(False)
    theirs = transformers.BertModel(transformers.BertConfig()).eval().half()
    ours = shardwise.init_inference(copy.deepcopy(theirs), replace_with_kernel_inject=True)
    theirs.to(ours.device)

    ids = torch.randint(theirs.config.vocab_size, (flags.batch, flags.tokens), device=ours.device)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    rounds = [[milliseconds(model, batch) for model in (ours, theirs)] for _ in range(5 + flags.repeats)][5:]
    own, other = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"shardwise {own:.2f} ms, transformers {other:.2f} ms: {other / own:.1f} times as fast")


if __name__ == "__main__":
    main()
