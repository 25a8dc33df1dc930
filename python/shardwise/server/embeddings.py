"""The routes /v1/embeddings, in OpenAI's shape, and /v1/rerank, in that of Cohere, Jina and vLLM."""

import asyncio
import base64
import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shardwise.embedding import Embedder, Reranker
from shardwise.embedding.frames import Tokens
from shardwise.embedding.layers import Rows, normalize
from shardwise.embedding.readout import Readout
from shardwise.embedding.tasks import Task
from shardwise.server.embedding_schema import EmbeddingBody, InputBody, RerankBody
from shardwise.server.errors import ApiError, blaming
from shardwise.server.limits import MAX_CHOICES
from shardwise.server.orders import check_reply
from shardwise.server.routes import Context, Exchange, Route
from shardwise.server.served import ROUTE_OF_TASK

_MAX_TOKENS = 2**20  # Of all the inputs of a request. A query counts once for each document.
_ENTRY_BYTES = 80  # Of an embedding or a result in a reply, without its values or its text.
_VALUE_BYTES = {"float": 16, "base64": 16 / 3}

SomeTask = TypeVar("SomeTask", bound=Task)


@dataclass(frozen=True)
class _Passes:
    """Inputs go to the engine as many at a time as they have places in the queue, so other requests have turns."""

    readout: Readout
    inputs: list[Tokens]
    places: int
    opening: dict[str, str]  # The reply's first fields, with its id.
    list_name: str
    entries: Callable[[Rows], Iterable[bytes]]  # Those of the reply's list, from a row for each input.

    async def run(self, exchange: Exchange) -> None:
        exchange.tally.id, pooled = self.opening["id"], []
        for first in range(0, len(self.inputs), self.places):
            batch = self.inputs[first : first + self.places]
            pooled += await self._pool(exchange, batch)
            exchange.tally.usage.prompt_tokens += sum(len(tokens.ids) for tokens in batch)
        await exchange.send_json(await asyncio.to_thread(self._reply, pooled, exchange.tally.usage.prompt_tokens))

    async def _pool(self, exchange: Exchange, batch: list[Tokens]) -> list[Rows]:
        requests = await asyncio.to_thread(self.readout.requests, batch)
        pooled: dict[int, Rows] = {}
        async with exchange.relay.submit(requests, max(len(tokens.ids) for tokens in batch)) as job:
            while not job.over:
                pooled |= {index: self.readout.read(batch, index, result) for index, _, result in await job.news()}
        return [pooled[index] for index in range(len(requests))]

    def _reply(self, pooled: list[Rows], tokens: int) -> list[bytes]:
        fields = self.opening | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        entries = self.entries(self.readout.rows(pooled)) if pooled else ()
        listed = [b"," + entry if place else entry for place, entry in enumerate(entries)]
        return [f'{json.dumps(fields)[:-1]}, "{self.list_name}": ['.encode(), *listed, b"]}"]


def _task(context: Context, body: InputBody, kind: type[SomeTask]) -> tuple[SomeTask, int]:
    """With the most tokens that an input may keep."""
    model, wanted = context.model, body.truncate_prompt_tokens or -1
    if not isinstance(task := model.loaded._task, kind):
        message = f"{model.name} is made to {model.task}, and cannot {kind.name}; use {ROUTE_OF_TASK[model.task]}"
        raise ApiError(400, message, param="model", code="unsupported_model")
    return task, model.context if wanted < 0 else min(wanted, model.context)


def _checked(context: Context, body: InputBody, task: Task, name: str, inputs: Iterable[Tokens]) -> list[Tokens]:
    """Unlike a Python caller, a client would see no warning, so nothing is cut unless it asks."""
    kept: list[Tokens] = []
    total = 0
    for index, tokens in enumerate(inputs):
        if tokens.is_cut and body.truncate_prompt_tokens is None:
            message = (
                f"the maximum context length is {context.model.context} tokens{context.model.context_note}, and "
                f"{name}[{index}] makes more; split it, or set truncate_prompt_tokens to -1 to have it cut"
            )
            raise ApiError(400, message, param=name, code="context_length_exceeded")
        if (total := total + len(tokens.ids)) > _MAX_TOKENS:
            message = f"{name} passes {_MAX_TOKENS} tokens in all at {name}[{index}]; send fewer at a time"
            raise ApiError(400, message, param=name, code="max_tokens_per_request")
        with blaming(name):
            task.readout.check(f"{name}[{index}]", tokens)
        kept.append(tokens)
    return kept


def _places(context: Context, inputs: Sequence[Tokens]) -> int:
    return min(max(len(inputs), 1), MAX_CHOICES, context.limits.queue)


def _check_own_ids(task: Task, body: EmbeddingBody) -> None:
    """Another tokenizer's ids would give embeddings that look sound and mean nothing. Special tokens tell most."""
    if body.prompt_name is not None:
        raise ApiError(400, "prompt_name applies to text; leave it out", param="prompt_name", code="invalid_value")
    assert task.reader.frame is not None
    opening, closing = task.reader.frame.opening, task.reader.frame.closing
    for index, ids in enumerate(body.input):
        if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            message = (
                f"input[{index}] lacks the ids that the model puts before and after a text, {opening} and {closing}, "
                "so it may come from another tokenizer; send text. LangChain's OpenAIEmbeddings does that with "
                "check_embedding_ctx_length=False"
            )
            raise ApiError(400, message, param="input", code="invalid_value")


def _vectors(rows: Rows, encoding: str) -> Iterator[bytes]:
    numbers = b"[%s]" % b",".join([b"%.9g"] * rows.shape[1])  # Nine digits tell any two float32 values apart.
    for index, row in enumerate(rows):
        is_text = encoding == "float"
        values = numbers % tuple(row.tolist()) if is_text else b'"%s"' % base64.b64encode(row.astype("<f4").tobytes())
        yield b'{"object":"embedding","index":%d,"embedding":%s}' % (index, values)


def _embeddings(context: Context, body: EmbeddingBody) -> _Passes:
    task, limit = _task(context, body, Embedder)
    with blaming("dimensions"):
        width = task.dimensions("dimensions", body.dimensions)
    size = len(body.input) * (_ENTRY_BYTES + width * _VALUE_BYTES[body.encoding_format])
    check_reply(round(size), context.limits.reply_bytes, "the number of inputs")
    if isinstance(body.input[0], str):
        given = task.reader.texts(body.input, task.reader.prompt(None, body.prompt_name), limit)
    else:
        _check_own_ids(task, body)
        given = task.reader.ids(body.input, limit)

    def entries(rows: Rows) -> Iterator[bytes]:
        is_rescaled = body.dimensions is not None and task.normalizes  # As OpenAI's shortened embeddings are.
        return _vectors(normalize(rows[:, :width]) if is_rescaled else rows[:, :width], body.encoding_format)

    inputs = _checked(context, body, task, "input", given)
    opening = {"id": f"embd-{secrets.token_hex(12)}", "object": "list", "model": context.model.name}
    return _Passes(task.readout, inputs, _places(context, inputs), opening, "data", entries)


def _rerank(context: Context, body: RerankBody) -> _Passes:
    task, limit = _task(context, body, Reranker)
    texts = [document.text for document in body.documents]
    echoes = [b',"document":{"text":%s}' % json.dumps(t).encode() if body.return_documents else b"" for t in texts]
    sizes = sorted((_ENTRY_BYTES + len(echo) for echo in echoes), reverse=True)
    check_reply(sum(sizes[: body.top_n or None]), context.limits.reply_bytes, "top_n")

    def entries(rows: Rows) -> Iterator[bytes]:
        for index, score in task.ranking(rows)[: body.top_n or None]:
            yield b'{"index":%d,"relevance_score":%r%s}' % (index, score, echoes[index])

    given = task.reader.texts(texts, task.reader.prompt(None, body.prompt_name), limit, body.query)
    inputs = _checked(context, body, task, "documents", given)
    opening = {"id": f"rerank-{secrets.token_hex(12)}", "model": context.model.name}
    return _Passes(task.readout, inputs, _places(context, inputs), opening, "results", entries)


ROUTES: list[Route[Any]] = [
    Route("/v1/embeddings", EmbeddingBody, _embeddings, generates=False),
    Route("/v1/rerank", RerankBody, _rerank, generates=False),
]
