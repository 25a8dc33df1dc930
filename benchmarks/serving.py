"""The server under load, beside `generate` on the same work, and what prefixes, schemas and adapters do to it."""

import argparse
import itertools
import json
import logging
import os
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from serving_tokenizer import synthetic_tokenizer

from shardwise import _core, devices, load
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.checkpoints.random import add_random_adapters, random_tensors
from shardwise.families import describe
from shardwise.model import Model
from shardwise.server import running
from shardwise.server.gate import log
from shardwise.server.limits import Limits
from shardwise.server.served import ServedModel

_OWN_TOKENS = 8  # What follows the shared prefix.


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# Random weights seldom close a string or a number, so each is bounded. The list is too long for a reply to end.
_PERSON = _record(
    name={"type": "string", "maxLength": 40},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    role={"enum": ["engineer", "manager", "designer"]},
    active={"type": "boolean"},
    summary={"type": "string", "maxLength": 200},
    tags={"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
)
_SCHEMA = _record(people={"type": "array", "items": _PERSON, "minItems": 200})


def random_model(config: Any, options: _core.EngineOptions, dtype: str, ranks: Sequence[int] = ()) -> Model:
    _, spec = describe(config)
    add_random_adapters(spec, ranks)
    options.devices.dtype = devices.parse_dtype(dtype)
    engine = _core.Engine(spec, random_tensors(spec, options.devices.dtype), options)
    return Model(engine, spec, synthetic_tokenizer(spec.vocabulary), {}, {})


def open_model(flags: argparse.Namespace) -> Model:
    options = {"device": flags.device, "tp": flags.tp, "threads": flags.threads, "prefix_cache": True}
    if flags.model not in SHAPES:
        model = load(flags.model, dtype=flags.dtype, **options)
        model._defaults = {}  # No end token, so that every request has the same length.
        return model
    return random_model(
        make_config(*SHAPES[flags.model]),
        devices.engine_options(**options),
        flags.dtype or "float16",
        [flags.lora_rank] * flags.lora,
    )


class Bench:
    """Every prompt is new, so that only the prefix test gains from the prefix cache."""

    def __init__(self, model: Model, served: ServedModel, port: int, flags: argparse.Namespace) -> None:
        self._model = model
        self._port = port
        self._flags = flags
        self._end_tokens = served.tokenizer.chat_end_tokens
        self._encode = served.tokenizer.encode
        self._random = random.Random(0)
        words = [text.decode() for text in served.token_texts if re.fullmatch(b" [a-z]+", text)][:4000]
        added = len(served.tokenizer.encode(words[0] * 2)) - 2
        self._words = [word for word in words if len(served.tokenizer.encode(word * 2)) == 2 + added]
        self.tokens = flags.clients * flags.rounds * flags.new_tokens

    def _text(self, tokens: int) -> str:
        return "".join(self._random.choices(self._words, k=tokens))

    def _ask(
        self,
        prompts: Sequence[Sequence[str | list[int]]],
        new_tokens: int,
        schema: Any = None,
        adapters: Sequence[str] = (),
        lengths: Mapping[int, int] | None = None,
    ) -> Any:
        """`lengths` gives some clients other than `new_tokens`."""
        fields: dict[str, Any] = {"max_tokens": new_tokens, "temperature": 0}
        if schema is not None:
            fields |= {"structured_outputs": {"json": schema}, "stop_token_ids": self._end_tokens}
        models = itertools.cycle([{"model": name} for name in adapters] or [{}])
        work = [
            [{"prompt": text, **fields, **model} for text in mine] for mine, model in zip(prompts, models, strict=False)
        ]
        for client, length in (lengths or {}).items():
            work[client] = [request | {"max_tokens": length} for request in work[client]]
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

    def online(self, schema: Any = None, adapters: Sequence[str] = ()) -> tuple[float, list[list[float]]]:
        """Tokens a second, and the seconds from each request to each of its tokens. Clients share out the adapters."""
        flags = self._flags
        prompts = [[self._text(flags.prompt_tokens) for _ in range(flags.rounds)] for _ in range(flags.clients)]
        result = self._ask(prompts, flags.new_tokens, schema, adapters)
        tokens = sum(reply["usage"]["completion_tokens"] for reply in result["replies"])
        if tokens != self.tokens:
            raise SystemExit(
                f"the replies had {tokens} tokens in place of {self.tokens}; give a schema that ends later"
            )
        return tokens / result["seconds"], [reply["arrivals"] for reply in result["replies"]]

    def beside_long_prompts(self, tokens: int) -> dict[str, Any]:
        """One more client sends such prompts, one after another, while the others stream."""
        flags = self._flags
        streams = [[self._text(flags.prompt_tokens)] for _ in range(flags.clients)]
        long = [self._text(tokens) for _ in range(flags.repeats + 1)]
        replies = self._ask([*streams, long], flags.new_tokens, lengths={len(streams): 1})["replies"]
        return {
            "between_tokens_ms": spread(gaps(reply["arrivals"] for reply in replies[: len(streams)])),
            "long_first_token_ms": spread([reply["arrivals"][0] for reply in replies[len(streams) :]]),
        }

    def shared_prefix(self, as_ids: bool) -> dict[str, float]:
        """Prompts of token ids leave the tokenizer out, which the cache cannot spare."""
        prefixes = [self._text(self._flags.prefix_tokens) for _ in range(self._flags.repeats + 1)]
        prompts = [prefix + self._text(_OWN_TOKENS) for prefix in prefixes for _ in range(2)]
        given = [self._encode(prompt) if as_ids else prompt for prompt in prompts]
        replies = self._ask([given], 1)["replies"][2:]  # The first pair warms up.
        first, second = (1000 * median(reply["arrivals"][0] for reply in replies[turn::2]) for turn in range(2))
        cached = replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        return {"first_ms": first, "second_ms": second, "times_sooner": first / second, "cached_tokens": cached}


def loop_seconds() -> float:
    """The processor time of the server's event loop."""
    (ident,) = (thread.ident for thread in threading.enumerate() if thread.name == "shardwise-server")
    return time.clock_gettime(time.pthread_getcpuclockid(ident or 0))


def gaps(streams: Iterable[list[float]]) -> list[float]:
    return [later - earlier for times in streams for earlier, later in itertools.pairwise(times)]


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
        "between_tokens_ms": spread(gaps(streams)),
        "event_loop_us_per_token": 1e6 * median(busy) / bench.tokens,
    }


def cost_of(feature: str, bench: Bench, repeats: int, **options: Any) -> dict[str, Any]:
    """The same number of tokens with and without a feature on every request, in turns. The first turn warms up."""
    turns = []
    for turn in range(repeats + 1):
        (free, _), (costly, _) = bench.online(), bench.online(**options)
        turns.append((free, costly))
        print(f"turn {turn}: {free:,.1f} tokens a second free, {costly:,.1f} with the {feature}", file=sys.stderr)
    free, costly = map(median, zip(*turns[1:], strict=True))
    return {
        "free_tokens_per_second": free,
        f"{feature}_tokens_per_second": costly,
        f"{feature}_cost_percent": 100 * (1 - costly / free),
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
    parser.add_argument(
        "--schema",
        nargs="?",
        const=_SCHEMA,
        type=lambda path: json.loads(Path(path).read_bytes()),
        metavar="FILE",
        help="Measure only what a JSON schema on every request costs. Default: a long list of people",
    )
    parser.add_argument("--long-prompts", type=int, metavar="TOKENS", help="Measure what such prompts do to streams")
    parser.add_argument("--lora", type=int, default=0, metavar="N", help="Measure only what N random adapters cost")
    parser.add_argument("--lora-rank", type=int, default=16)
    flags = parser.parse_args()
    if flags.lora and (flags.model not in SHAPES or flags.schema is not None):
        parser.error("--lora needs a shape, and no --schema")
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
            if flags.schema is not None:
                show(cost_of("schema", bench, flags.repeats, schema=flags.schema))
                return
            if flags.lora:
                show(cost_of("adapters", bench, flags.repeats, adapters=served.names[1:]))
                return
            if flags.long_prompts:
                bench.beside_long_prompts(flags.long_prompts)  # To warm up.
                show(bench.beside_long_prompts(flags.long_prompts))
            else:
                show(under_load(bench, flags.repeats))
            show({"shared_prefix": bench.shared_prefix(False), "shared_prefix_of_ids": bench.shared_prefix(True)})


if __name__ == "__main__":
    main()
