"""The time between the tokens of running streams while photos arrive, and the photos' time to their first token.

The decoder and the vision tower have random weights. The clients run in processes of their own.
"""

import argparse
import asyncio
import base64
import contextlib
import gc
import http.client
import io
import itertools
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
import PIL.Image
from serving_tokenizer import synthetic_tokenizer

from shardwise import _core, devices
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.checkpoints.random import random_tensors
from shardwise.checkpoints.tensors import StoredTensor, dense_strides
from shardwise.families import describe
from shardwise.model import Model
from shardwise.server import running
from shardwise.server.limits import IMAGE_BODY_BYTES, Limits
from shardwise.server.served import ServedModel
from shardwise.text import Tokenizer
from shardwise.vision.kinds import KINDS, Kind
from shardwise.vision.reader import Setting, TowerVision
from shardwise.vision.tower import skeleton
from shardwise.vision.weights import TowerWeights

Request = tuple[str, dict[str, Any]]  # A path and a body.

_TINY_TEXT = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 4000}
_TINY_HEADS = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
_TINY_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
_PHOTO = (1152, 896)  # 1,008 tokens.
_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 16,
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_TEMPLATE = "{% for part in messages[0].content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}"
_JSON = {"content-type": "application/json"}
_SETTLING = 1.0  # Seconds for the streams to start, before anything is measured.


def _random_tower(kind: Kind) -> TowerWeights:
    shapes = {name: tuple(tensor.shape) for name, tensor in skeleton(kind).state_dict().items()}
    size = max(int(np.prod(shape)) for shape in shapes.values())
    noise = _core.Storage.borrow(0.02 * np.random.default_rng(0).standard_normal(size, np.float32))
    ones = _core.Storage.borrow(np.ones(size, np.float32))
    tensors = {
        name: StoredTensor(
            name,
            "noise",
            ones if "norm" in name and name.endswith("weight") else noise,
            "F32",
            shape,
            dense_strides(shape),
        )
        for name, shape in shapes.items()
    }
    return TowerWeights(tensors, kind.modules)


def random_model(flags: argparse.Namespace) -> Model:
    is_tiny = flags.shape == "tiny"
    text_type, text = ("qwen3_5_text", _TINY_TEXT | _TINY_HEADS) if is_tiny else SHAPES[flags.shape]
    family, spec = describe(make_config(text_type, text))
    words = synthetic_tokenizer(spec.vocabulary - 1)._tokenizer
    words.add_special_tokens({"additional_special_tokens": ["<|image|>"]})
    words.chat_template = _TEMPLATE
    tower = {"out_hidden_size": spec.hidden, **(_TINY_TOWER if is_tiny else {})}
    fields = {"text_config": text, "vision_config": tower, "image_token_id": words.convert_tokens_to_ids("<|image|>")}
    model_type = text_type.removesuffix("_text")
    kind = KINDS[model_type](make_config(model_type, fields))
    spec.images = kind.image_spec(spec)

    options = devices.engine_options(device=flags.device, threads=flags.threads, prefix_cache=True)
    options.devices.dtype, options.led = devices.parse_dtype(flags.dtype), True
    files = {"preprocessor_config.json": json.dumps(_PROCESSOR).encode()}
    setting = Setting(
        kind=kind, family=family, vocabulary=spec.vocabulary, files=files, options=options, tower_adapters={}
    )
    vision = TowerVision(setting, _random_tower(kind))
    vision.load()
    engine = _core.Engine(spec, random_tensors(spec, options.devices.dtype), options)
    return Model(engine, spec, Tokenizer(words), {}, {}, vision=vision)


def photo_request(seed: int) -> Request:
    """Smooth colours under some grain, which make a JPEG of a photo's size."""
    rng = np.random.default_rng(seed)
    colours = PIL.Image.fromarray(rng.integers(20, 230, (14, 18, 3), np.uint8)).resize(_PHOTO)
    grainy = np.asarray(colours).clip(max=235) + rng.integers(0, 20, (*_PHOTO[::-1], 1), np.uint8)
    PIL.Image.fromarray(grainy).save(content := io.BytesIO(), "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is in this photo?"}]
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


def ask(port: int, request: Request) -> tuple[float, int]:
    """The seconds to a reply of one token, and the prompt's tokens."""
    body = json.dumps(request[1])
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        start = time.monotonic()
        connection.request("POST", request[0], body, _JSON)
        reply = json.load(connection.getresponse())
    if "error" in reply:
        raise RuntimeError(f"the server refused a request: {reply}")
    return time.monotonic() - start, reply["usage"]["prompt_tokens"]


def arrive(port: int, requests: list[Request], start: float, rate: float) -> list[float]:
    """Each is sent at its time, whether or not those before it have been answered."""

    def send(number: int) -> float:
        time.sleep(max(start + number / rate - time.monotonic(), 0))
        return ask(port, requests[number])[0]

    with ThreadPoolExecutor(max(len(requests), 1)) as pool:
        return list(pool.map(send, range(len(requests))))


class _Stream(asyncio.Protocol):
    def __init__(self) -> None:
        self.arrivals: list[float] = []
        self.last = b""

    def data_received(self, data: bytes) -> None:
        self.last = data
        if b'"text":' in data:
            self.arrivals.append(time.monotonic())


def listen(port: int, bodies: list[dict[str, Any]], start: float, end: float) -> list[float]:
    """The gaps of all streams. Tokens that come together count as one, so that no gap is zero."""

    async def run() -> list[_Stream]:
        connections = [await asyncio.get_running_loop().create_connection(_Stream, "127.0.0.1", port) for _ in bodies]
        for (transport, _), body in zip(connections, map(json.dumps, bodies), strict=True):
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            transport.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        await asyncio.sleep(end - time.monotonic())
        for transport, _ in connections:
            transport.close()
        return [stream for _, stream in connections]

    gc.disable()
    streams = asyncio.run(run())
    for stream in streams:
        if not stream.arrivals or b"[DONE]" in stream.last or b'"error"' in stream.last:
            raise RuntimeError(f"a stream did not run to the end of the measurement: {stream.last!r}")
    return [b - a for stream in streams for a, b in itertools.pairwise(stream.arrivals) if a >= start]


def _spread(seconds: list[float]) -> str:
    median, worst = 1000 * np.percentile(seconds, [50, 99])
    return f"median {median:.1f} ms, 99th percentile {worst:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["tiny", *(name for name, (kind, _) in SHAPES.items() if kind.startswith(("qwen3_5", "qwen4")))]
    parser.add_argument("shape", nargs="?", default="qwen4-35b-a3b-half", choices=names)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--rate", type=float, default=2, help="Arrivals a second.")
    parser.add_argument("--seconds", type=float, default=8, help="Of each of the three measurements.")
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--dtype", default="bfloat16")
    flags = parser.parse_args()
    count, rng = max(round(flags.rate * flags.seconds), 1), np.random.default_rng(0)

    with (
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as clients,
        contextlib.ExitStack() as stack,
    ):
        making = clients.map(photo_request, range(count + 4))
        served = ServedModel(stack.enter_context(random_model(flags)), flags.shape)
        port = stack.enter_context(running.in_background(served, Limits(body_bytes=IMAGE_BODY_BYTES))).port
        running.tune_process()
        photos = list(making)
        with ThreadPoolExecutor(4) as pool:  # Each of the server's threads for images sets up its own libraries.
            tokens = max(used for _, used in pool.map(ask, [port] * 4, photos[count:]))

        def prompt(length: int) -> list[int]:
            return list(rng.integers(served.vocabulary - 2, size=length).tolist())

        # Only whole words, since half a character is not sent.
        words = [token for token, text in enumerate(served.token_texts) if text.isalpha()][:1000]
        endless = {"max_tokens": served.context - 128, "stream": True, "logit_bias": dict.fromkeys(words, 100)}

        def measure(requests: list[Request], seconds: float) -> tuple[list[float], list[float]]:
            bodies = [{"prompt": prompt(128), **endless} for _ in range(flags.streams)]
            start = time.monotonic() + _SETTLING
            gaps = clients.submit(listen, port, bodies, start, start + seconds)
            waits = clients.submit(arrive, port, requests, start, flags.rate)
            return gaps.result(), waits.result()

        def texts(number: int) -> list[Request]:
            return [("/v1/completions", {"prompt": prompt(tokens), "max_tokens": 1}) for _ in range(number)]

        measure(texts(2), 2)  # Captures the graphs.
        print(f"{flags.shape}: {served.loaded._summary}; {flags.streams} streams")
        print(f"{flags.rate:g} arrivals a second, of {tokens} tokens each", flush=True)
        worst = {}
        for name, requests in {"No arrivals": [], "Text": texts(count), "Images": photos[:count]}.items():
            gaps, waits = measure(requests, flags.seconds)
            worst[name] = np.percentile(gaps, 99)
            first = f"; to the first token, {_spread(waits)}" if waits else ""
            print(f"{name}: between tokens, {_spread(gaps)}{first}", flush=True)
        print(
            f"With images the 99th percentile is {worst['Images'] / worst['No arrivals']:.2f} times that with no "
            f"arrivals, and {worst['Images'] / worst['Text']:.2f} times that with text"
        )


if __name__ == "__main__":
    main()
