"""The server under load, beside `generate` on the same work, and what a shared prefix saves."""

import argparse
import itertools
import json
import logging
import os
import random
import re
import string
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import tokenizers

from shardwise import _core, devices, load
from shardwise._util.extras import from_transformers
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.families import describe
from shardwise.model import Model
from shardwise.server import running
from shardwise.server.gate import log
from shardwise.server.limits import Limits
from shardwise.server.served import ServedModel
from shardwise.text import Tokenizer

_OWN_TOKENS = 8  # What follows the shared prefix.


def synthetic_tokenizer(size: int) -> Tokenizer:
    """Byte-level, like Llama 3's: every byte, and then words of five bytes or so, one in eight with an accent."""
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    space, accent = (split.pre_tokenize_str(text)[0][0] for text in " é")
    stems = ("".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    words = (space + stem + accent * (index % 8 == 0) for index, stem in enumerate(stems))
    tokens = itertools.islice(itertools.chain(sorted(split.alphabet()), words), size)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, tokenizers.decoders.ByteLevel()
    return Tokenizer(from_transformers("PreTrainedTokenizerFast")(tokenizer_object=tokenizer))


def random_model(config: Any, options: _core.EngineOptions, dtype: str) -> Model:
    _, spec = describe(config)
    options.devices.dtype = devices.parse_dtype(dtype)
    engine = _core.Engine(spec, random_tensors(spec, options.devices.dtype), options)
    return Model(engine, spec, synthetic_tokenizer(spec.vocabulary), {}, {})


def open_model(flags: argparse.Namespace) -> Model:
    options = {"device": flags.device, "tp": flags.tp, "threads": flags.threads, "prefix_cache": True}
    if flags.model not in SHAPES:
        model = load(flags.model, dtype=flags.dtype, **options)
        model._defaults = {}  # No end token, so that every request has the same length.
        return model
    return random_model(make_config(*SHAPES[flags.model]), devices.engine_options(**options), flags.dtype or "float16")


class Bench:
    """Every prompt is new, so that only the prefix test gains from the prefix cache."""

    def __init__(self, model: Model, served: ServedModel, port: int, flags: argparse.Namespace) -> None:
        self._model = model
        self._port = port
        self._flags = flags
        self._random = random.Random(0)
        words = [text.decode() for text in served.token_texts if re.fullmatch(b" [a-z]+", text)][:4000]
        added = len(served.tokenizer.encode(words[0] * 2)) - 2
        self._words = [word for word in words if len(served.tokenizer.encode(word * 2)) == 2 + added]
        self.tokens = flags.clients * flags.rounds * flags.new_tokens

    def _text(self, tokens: int) -> str:
        return "".join(self._random.choices(self._words, k=tokens))

    def _ask(self, prompts: list[list[str]], new_tokens: int) -> Any:
        work = [[{"prompt": text, "max_tokens": new_tokens, "temperature": 0} for text in mine] for mine in prompts]
        command = [sys.executable, str(Path(__file__).with_name("serving_clients.py"))]
        orders = json.dumps({"port": self._port, "work": work})
        return json.loads(subprocess.run(command, input=orders, stdout=subprocess.PIPE, text=True, check=True).stdout)

    def offline(self) -> float:
        """Tokens a second, from batches of as many prompts as there are clients."""
        flags = self._flags
        batches = [[self._text(flags.prompt_tokens) for _ in range(flags.clients)] for _ in range(flags.rounds)]
        start = time.perf_counter()
        results = [out for batch in batches for out in self._model.generate(batch, max_new_tokens=flags.new_tokens)]
        return sum(len(out.token_ids) for out in results) / (time.perf_counter() - start)

    def online(self) -> tuple[float, list[list[float]]]:
        """Tokens a second, and the seconds from each request to each of its tokens."""
        flags = self._flags
        prompts = [[self._text(flags.prompt_tokens) for _ in range(flags.rounds)] for _ in range(flags.clients)]
        result = self._ask(prompts, flags.new_tokens)
        tokens = sum(reply["usage"]["completion_tokens"] for reply in result["replies"])
        return tokens / result["seconds"], [reply["arrivals"] for reply in result["replies"]]

    def shared_prefix(self) -> dict[str, float]:
        prefixes = [self._text(self._flags.prefix_tokens) for _ in range(self._flags.repeats + 1)]
        prompts = [prefix + self._text(_OWN_TOKENS) for prefix in prefixes for _ in range(2)]
        replies = self._ask([prompts], 1)["replies"][2:]  # The first pair warms up.
        first, second = (1000 * median(reply["arrivals"][0] for reply in replies[turn::2]) for turn in range(2))
        cached = replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        return {"first_ms": first, "second_ms": second, "times_sooner": first / second, "cached_tokens": cached}


def loop_seconds() -> float:
    """The processor time of the server's event loop."""
    (ident,) = (thread.ident for thread in threading.enumerate() if thread.name == "shardwise-server")
    return time.clock_gettime(time.pthread_getcpuclockid(ident or 0))


def spread(seconds: list[float]) -> dict[str, float]:
    """There are no gaps between tokens if every reply arrived in one piece."""
    milliseconds = 1000 * np.percentile(seconds or [np.nan], [50, 99, 100])
    return dict(zip(["median", "p99", "most"], milliseconds.tolist(), strict=True))


def under_load(bench: Bench, repeats: int) -> dict[str, Any]:
    """The two take turns, so that a change in the machine's speed meets both. The first turn warms up."""
    turns = []
    for turn in range(repeats + 1):
        offline, start = bench.offline(), loop_seconds()
        online, arrivals = bench.online()
        turns.append((offline, online, arrivals, loop_seconds() - start))
        print(f"turn {turn}: {offline:,.1f} tokens a second offline, {online:,.1f} served", file=sys.stderr)
    offline_rates, online_rates, all_arrivals, busy = zip(*turns[1:], strict=True)
    streams = list(itertools.chain(*all_arrivals))
    return {
        "offline_tokens_per_second": median(offline_rates),
        "served_tokens_per_second": median(online_rates),
        "share_of_offline": median(online_rates) / median(offline_rates),
        "first_token_ms": spread([times[0] for times in streams]),
        "between_tokens_ms": spread([b - a for times in streams for a, b in itertools.pairwise(times)]),
        "event_loop_us_per_token": 1e6 * median(busy) / bench.tokens,
    }


def show(figures: dict[str, Any]) -> None:
    for name, value in figures.items():
        parts = value.items() if isinstance(value, dict) else [("", value)]
        print(f"{name}:", ", ".join(f"{key} {number:.3f}".strip() for key, number in parts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"A hub name, a folder, or a shape with random weights: {', '.join(SHAPES)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype")
    parser.add_argument("--tp", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2, help="Requests that each client sends in a turn")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--prefix-tokens", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    if min(flags.clients, flags.rounds, flags.prompt_tokens, flags.new_tokens - 1, flags.repeats) < 1:
        parser.error("--new-tokens must be 2 or more, and the other counts 1 or more")

    log.setLevel(logging.INFO)  # The log is part of a request's cost.
    log.addHandler(logging.FileHandler(os.devnull))
    with open_model(flags) as model:
        served = ServedModel(model, flags.model)
        with running.in_background(served, Limits()) as server:
            bench = Bench(model, served, server.port, flags)
            running.tune_process()
            work = f"{flags.clients} clients, {flags.prompt_tokens} tokens in and {flags.new_tokens} out"
            print(f"{flags.model}: {model._summary}; {work}", flush=True)
            show(under_load(bench, flags.repeats))
            show({"shared_prefix": bench.shared_prefix()})


if __name__ == "__main__":
    main()
