"""Texts a second through Model.embed and through sentence-transformers, taking turns on the same texts."""

import argparse
import functools
import logging
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import sentence_transformers
import torch
import transformers

import shardwise

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"]
WORDS = {"short": (3, 25), "long": (40, 250)}  # The fewest and the most in a text. Each word is one token.
MULTIPLICATIONS = 1e11  # Of one turn, which is then about two seconds on one core.


def random_texts(vocabulary: list[str], words: tuple[int, int], tokens: float) -> list[str]:
    draws, count = random.Random(0), max(round(2 * tokens / sum(words)), 1)
    return [" ".join(draws.choices(vocabulary, k=draws.randint(*words))) for _ in range(count)]


def timed(embed: Callable[[], Any], clock: Callable[[], float]) -> tuple[float, Any]:
    start = clock()
    rows = embed()
    return clock() - start, rows


def compare(name: str, flags: argparse.Namespace) -> None:
    theirs = sentence_transformers.SentenceTransformer(name, device=flags.device, model_kwargs={"dtype": flags.dtype})
    vocabulary = sorted(word for word in theirs.tokenizer.get_vocab() if word.isascii() and word.isalpha())
    weights = sum(weight.numel() for path, weight in theirs.named_parameters() if "embeddings" not in path)
    clock = time.process_time if flags.cpu_time else time.perf_counter
    with shardwise.load(name, device=flags.device, dtype=flags.dtype, threads=flags.threads) as ours:
        for kind, words in WORDS.items():
            texts = random_texts(vocabulary, words, flags.scale * MULTIPLICATIONS / weights)
            # It sorts texts by length. In fewer than eight batches it would pad far more than in a real job.
            batch_size = min(flags.batch_size, max(len(texts) // 8, 1))
            sides: list[Callable[..., Any]] = [ours.embed, functools.partial(theirs.encode, batch_size=batch_size)]
            for side in sides:
                side(texts[:4])
            turns = [[timed(functools.partial(side, texts), clock) for side in sides] for _ in range(flags.turns)]
            own, other = (len(texts) / min(seconds for seconds, _ in side) for side in zip(*turns, strict=True))
            (_, found), (_, expected) = turns[0]
            difference = np.abs(found - expected).max() / np.abs(expected).max()
            print(f"| {name} | {len(texts)} {kind} | {own:.1f} | {other:.1f} | {own / other:.2f} | {difference:.0e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for each side")
    parser.add_argument("--batch-size", type=int, default=32, help="the most for sentence-transformers")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of texts")
    parser.add_argument("--turns", type=int, default=2, help="for each side, of which the fastest counts")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall's, for one thread on a busy host")
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    print("| Model | Texts | shardwise, texts/s | sentence-transformers, texts/s | Ratio | Largest difference |")
    print("|---|---|---|---|---|---|")
    for name in flags.models:
        compare(name, flags)


if __name__ == "__main__":
    main()
