"""`Model.embed` and `Model.rerank`, in steps that the server shares."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np

from shardwise import _core
from shardwise._util import arguments
from shardwise.checkpoints.folder import ModelFolder
from shardwise.embedding.frames import Tokens
from shardwise.embedding.inputs import InputReader, listed
from shardwise.embedding.layers import ACTIVATIONS, Layer, Rows, normalize, read_linear
from shardwise.embedding.readout import Readout
from shardwise.embedding.recipe import Recipe, Source
from shardwise.errors import ArgumentError, CheckpointError, ConfigError, InputError
from shardwise.families.family import Family
from shardwise.text.files import has_tokenizer, load_pretrained

_BATCH = 256  # Inputs. The engine runs one batch while the next is tokenised.


class Task:
    name: Literal["embed", "rerank"]

    def __init__(self, recipe: Recipe, reader: InputReader, readout: Readout) -> None:
        self.reader, self.readout = reader, readout
        self._recipe = recipe

    def _run(self, engine: _core.Engine, name: str, inputs: Iterable[Tokens], count: int, truncation: Any) -> Rows:
        """`name` is the caller's for the list of inputs."""
        checked = self._checked(name, inputs, None if truncation is None else arguments.flag("truncation", truncation))
        readout, rows, done = self.readout, np.empty((count, self._recipe.width), np.float32), 0
        running: collections.deque[tuple[list[Tokens], list[_core.Ticket]]] = collections.deque()
        try:
            while done < count:
                while len(running) < 2 and (batch := list(itertools.islice(checked, _BATCH))):
                    running.append((batch, engine.submit(readout.requests(batch))))
                batch, tickets = running[0]
                pooled = [readout.read(batch, index, ticket.result()) for index, ticket in enumerate(tickets)]
                rows[done : done + len(batch)] = readout.rows(pooled)
                done += len(running.popleft()[0])
        finally:
            for ticket in (ticket for _, tickets in running for ticket in tickets):
                ticket.cancel()
        return rows

    def _checked(self, name: str, inputs: Iterable[Tokens], truncation: bool | None) -> Iterator[Tokens]:
        limit = f"the model's limit of {self.reader.limit} tokens"
        for index, tokens in enumerate(inputs):
            self.readout.check(f"{name}[{index}]", tokens)
            if tokens.is_cut and truncation is None:
                arguments.warn(f"{name} are cut to {limit}; split them, or pass truncation=True")
                truncation = True
            if tokens.is_cut and not truncation:
                raise InputError(f"{name}[{index}] passes {limit}; split it, or pass truncation=True")
            yield tokens


class Embedder(Task):
    name = "embed"

    @property
    def normalizes(self) -> bool:
        return self._recipe.layers[-1:] == [normalize]

    def dimensions(self, name: str, wanted: Any) -> int:
        width = self._recipe.width
        if wanted is None:
            return min(self._recipe.truncate_dim or width, width)
        if not 1 <= arguments.integer(name, wanted) <= width:
            raise InputError(f"{name}={wanted} is out of range; the model's embeddings allow 1 to {width}")
        return int(wanted)

    def embed(
        self,
        engine: _core.Engine,
        texts: Any,
        *,
        prompt: Any,
        prompt_name: Any,
        normalize_embeddings: Any,
        truncate_dim: Any,
        truncation: Any,
    ) -> Rows:
        entries = [texts] if isinstance(texts, str) else listed("texts", texts)
        is_one = isinstance(texts, str) or (bool(entries) and isinstance(arguments.plain(entries[0]), int))
        entries = [entries] if is_one and not isinstance(texts, str) else entries
        width, is_unit = self.dimensions("truncate_dim", truncate_dim), normalize_embeddings
        arguments.flag("normalize_embeddings", is_unit)
        if entries and isinstance(arguments.plain(entries[0]), list | tuple | range):
            if prompt is not None or prompt_name is not None:
                raise ArgumentError("prompt and prompt_name apply to text, and not to token ids; omit them")
            ids = [arguments.integers(f"texts[{index}]", entry) for index, entry in enumerate(entries)]
            inputs = self.reader.ids(ids, self.reader.limit)
        else:
            inputs = self.reader.texts(
                _texts("texts", entries), self.reader.prompt(prompt, prompt_name), self.reader.limit
            )
        rows = np.ascontiguousarray(self._run(engine, "texts", inputs, len(entries), truncation)[:, :width])
        rows = normalize(rows) if is_unit else rows
        return rows[0] if is_one else rows


class Reranker(Task):
    name = "rerank"

    def rerank(
        self,
        engine: _core.Engine,
        query: Any,
        documents: Any,
        *,
        top_k: Any,
        prompt: Any,
        prompt_name: Any,
        truncation: Any,
    ) -> list[dict[str, Any]]:
        if top_k is not None and arguments.integer("top_k", top_k) < 0:
            raise InputError(f"top_k={top_k} is negative; give None for all the documents")
        texts, query = _texts("documents", listed("documents", documents)), arguments.text("query", query)
        inputs = self.reader.texts(texts, self.reader.prompt(prompt, prompt_name), self.reader.limit, query)
        ranking = self.ranking(self._run(engine, "documents", inputs, len(texts), truncation))
        return [{"corpus_id": index, "score": score} for index, score in ranking[:top_k]]

    def ranking(self, rows: Rows) -> list[tuple[int, float]]:
        """Each document's index and score, best first. Equal scores keep their order."""
        return sorted(enumerate(self._recipe.activation(rows)[:, 0].tolist()), key=lambda entry: -entry[1])


def _texts(name: str, entries: list[Any]) -> list[str]:
    return [arguments.text(f"{name}[{index}]", entry) for index, entry in enumerate(entries)]


def _classifier(folder: ModelFolder, family: Family, spec: _core.ModelSpec) -> list[Layer]:
    stored = {family.bare_name(name): tensor for name, tensor in folder.stored_tensors().items()}
    layers: list[Layer] = []
    width = spec.embedding
    for name, activation in family.classifier:
        linear = read_linear(stored, name, width, folder.name, bias=f"{name}.bias" in stored)
        layers, width = [*layers, linear, ACTIVATIONS[activation]], len(linear.weight)
    if width != 1:
        raise CheckpointError(
            f"{folder.name}'s classifier has {width} outputs, and its config one label; "
            "use the config that belongs to these weights"
        )
    return layers


def make_task(recipe: Recipe, folder: ModelFolder, family: Family, spec: _core.ModelSpec) -> Embedder | Reranker:
    pad = getattr(folder.config(), "pad_token_id", None)
    if family.positions_follow_pad_id and not isinstance(pad, int):
        raise ConfigError(f"the model's config has pad_token_id={pad!r}, from which its positions count; set it")
    context = spec.context - (pad + 1 if pad is not None and family.positions_follow_pad_id else 0)
    pretrained = load_pretrained(folder.companions) if has_tokenizer(folder.companions) else None
    kind, texts = (Embedder, 1) if recipe.task == "embed" else (Reranker, 2)
    reader = InputReader(pretrained, recipe.text, texts, context, has_types=spec.token_types > 0)
    layers = _classifier(folder, family, spec) if recipe.source is Source.CLASSIFIER else recipe.layers
    return kind(recipe, reader, Readout(recipe, family, spec, pad, layers))
