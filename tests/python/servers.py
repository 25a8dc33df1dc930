"""Real servers on loopback for tests, and the ways in which tests talk to them."""

import contextlib
import functools
import http.client
import json
import re
import shutil
import subprocess
import sys
import time

import openai
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

import shardwise
from processes import environment
from reference import Reference, build_model
from shardwise.server.access import Access
from shardwise.server.limits import Limits
from shardwise.server.running import in_background
from shardwise.server.served import ServedModel
from test_text import byte_level

NAME = "tiny"
CONTEXT = 2**17
END, TURN, VOCABULARY = 258, 259, 262  # The last ids have no token.
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}<|turn|>assistant:"
JSON = {"content-type": "application/json"}

NEVER_ENDS = {"logit_bias": {str(END): -100}}
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 100, **NEVER_ENDS}  # Minutes of work.


def tokenizer():
    special = {"eos_token": "<|end|>", "additional_special_tokens": ["<|turn|>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(), chat_template=TEMPLATE, **special)


def only(characters):
    """A bias that keeps a random model to these characters, each of which is one token."""
    return {"logit_bias": {str(token): 100 for token in tokenizer().convert_tokens_to_ids(list(characters))}}


def save_tiny(folder):
    """A random Llama with a byte-level tokenizer and a chat template."""
    model = build_model("llama")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data.normal_(0, 0.2)
    model.config.max_position_embeddings = CONTEXT
    model.config.eos_token_id = model.generation_config.eos_token_id = END
    tokenizer().save_pretrained(folder)
    return Reference.saved(model, folder)


def with_files(tiny, tmp_path, *, generation=None, words=None):
    """A copy of the tiny model's folder, with other generation settings or another tokenizer."""
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    if words is not None:
        words.save_pretrained(folder)
    return folder


def cache_bytes(tiny, pages, device="cpu"):
    """Each back end pads a page in its own way."""
    with shardwise.load(tiny.folder, device=device, threads=1, kv_cache_bytes=2**26) as model:
        return pages * (2**26 // model._engine.stats().page_capacity)


class Client:
    """The official client, and plain HTTP for what that cannot send or hides."""

    def __init__(self, port, key=None):
        self.port = port
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.openai = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key or "none", max_retries=0)
        self.complete = functools.partial(self.openai.completions.create, model=NAME)
        self.chat = functools.partial(self.openai.chat.completions.create, model=NAME)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def begin(self, fields, path="/v1/completions"):
        """Sends a request, and returns the connection without waiting."""
        connection = self.connect()
        connection.request("POST", path, json.dumps(fields), self.headers | JSON)
        return connection

    def ask(self, method, path, body=None, headers=JSON):
        with contextlib.closing(self.connect()) as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, content, self.headers | headers)
            response = connection.getresponse()
            return response, response.read()

    def metrics(self):
        families = text_string_to_metric_families(self.ask("GET", "/metrics")[1].decode())
        return {
            " ".join([sample.name.removeprefix("shardwise_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, **wanted):
        """Returns the metrics, once these have their values."""
        deadline = time.monotonic() + 60
        while not wanted.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, {name: metrics[name] for name in wanted}
            time.sleep(0.005)
        return metrics

    def wait_until_idle(self):
        return self.wait_for(sequences_running=0, sequences_waiting=0, kv_pages_used=0, queue_length=0)


def events(content):
    """The documents of a stream, which must be well formed and complete."""
    *found, done, rest = content.decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") and "\n" not in event for event in found)
    return [json.loads(event.removeprefix("data: ")) for event in found]


@contextlib.contextmanager
def serving(folder, *, keys=(), share_prefixes=False, origins=(), limits=None, changes=None, **options):
    """A server in this process. The client's `model` is the one behind it."""
    options = {"device": "cpu", "threads": 1, "prefix_cache": True, "reproducible": True, "timeout": 60, **options}
    with shardwise.load(folder, **options) as model:
        served = ServedModel(model, NAME, changes)
        access = Access(keys, share_prefixes=share_prefixes, origins=origins)
        with in_background(served, limits or Limits(), access) as server:
            client = Client(server.port, *keys[:1])
            client.model, client.served = model, served
            try:
                with client.openai:
                    yield client
            finally:
                model.close()  # Or a failing test would wait for its endless requests.


# Serving must not need PyTorch.
COMMAND = [sys.executable, "-c", "import sys; sys.modules['torch'] = None; from shardwise.cli import main; main()"]


@contextlib.contextmanager
def command_serving(folder, log, *flags, key=None):
    """`shardwise serve` as a process, which is the client's `process`. All that it prints goes to `log`."""
    command = [*COMMAND, "serve", folder, "--port", 0, "--name", NAME, "--device", "cpu", "--threads", 1, *flags]
    with log.open("w") as output:
        variables = environment(SHARDWISE_API_KEY=key)
        process = subprocess.Popen(list(map(str, command)), env=variables, stdout=output, stderr=output)
    try:
        while not (found := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.02)
        client = Client(int(found[1]), key and key.split()[0])
        client.process = process
        with client.openai:
            yield client
    finally:
        process.kill()
        process.wait()
