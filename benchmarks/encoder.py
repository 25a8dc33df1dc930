"""A forward pass of BERT-base with random weights, through init_inference and in eager transformers."""

import argparse
import copy
import itertools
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
    parser.add_argument("--turns", type=int, default=5, help="of 20 calls, for each side")
    flags = parser.parse_args()
    torch.set_grad_enabled(False)
    theirs = transformers.BertModel(transformers.BertConfig()).eval().half()
    ours = shardwise.init_inference(copy.deepcopy(theirs), replace_with_kernel_inject=True)
    theirs.to(ours.device)

    ids = torch.randint(theirs.config.vocab_size, (flags.batch, flags.tokens), device=ours.device)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    turns = [[[milliseconds(model, batch) for _ in range(20)] for model in (ours, theirs)] for _ in range(flags.turns)]
    own, other = (statistics.median(itertools.chain(*times)) for times in zip(*turns, strict=True))
    print(f"shardwise {own:.2f} ms, transformers {other:.2f} ms: {other / own:.1f} times as fast")


if __name__ == "__main__":
    main()
