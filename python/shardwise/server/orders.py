"""From a request's fields to work for the engine. This takes time, so it runs beside the event loop."""

from dataclasses import dataclass, field
from typing import Any

from shardwise import _core
from shardwise.generation import Settings, blaming_defaults
from shardwise.server import limits
from shardwise.server.access import Identity, cache_scope
from shardwise.server.errors import ApiError, quoted
from shardwise.server.prompts import chat_ids, check_ids, completion_ids
from shardwise.server.schema import Body, ChatBody, CompletionBody
from shardwise.server.served import ServedModel
from shardwise.server.transcript import Cursor, token_offsets, unfinished_character

_COLDEST = 1e-5  # Lower temperatures are greedy, before float32 rounds them to zero.


@dataclass
class Prompt:
    ids: list[int]
    unfinished: bytes = b""  # The start of a character, if the ids end inside one and new tokens follow.
    opens_text: bool = False  # The new tokens are a chat's reply, or follow no text.
    echo: str | None = None
    offsets: list[int] = field(default_factory=list)  # Of each token in `echo`, if it comes with logprobs.
    scoring: _core.RequestSpec | None = None  # The pass that finds those logprobs.


@dataclass
class Order:
    prompts: list[Prompt]
    n: int
    requests: list[_core.RequestSpec]  # `n` for each prompt in turn, or none if no token is wanted.
    stops: list[bytes]
    top_logprobs: int | None  # None for no logprobs at all.
    stream: bool
    stream_usage: bool

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def longest_prompt(self) -> int:
        return max(len(prompt.ids) for prompt in self.prompts)


def completion_order(model: ServedModel, reply_limit: int, identity: Identity, body: CompletionBody) -> Order:
    _check_model(model, body)
    prompts = [Prompt(completion_ids(model, given, body.max_tokens)) for given in body.prompt]
    # A token's own logprob is written twice: in its list, and among the alternatives.
    logprob_bytes = 0 if body.logprobs is None else (2 + body.logprobs) * limits.COMPLETION_LOGPROB_BYTES
    size = len(prompts) * body.max_tokens * (limits.TOKEN_BYTES + logprob_bytes)
    if body.echo:
        text, tokens = sum(_echo_bytes(model, given) for given in body.prompt), sum(len(p.ids) for p in prompts)
        size += text + tokens * logprob_bytes
        if logprob_bytes:
            size += 2 * max(0, text - tokens * limits.TOKEN_BYTES)
    _check_reply(body.n * size, reply_limit, "logprobs, n, max_tokens or the number of prompts")

    scope = cache_scope(identity, body)
    for given, prompt in zip(body.prompt, prompts, strict=True):
        prompt.opens_text = all(model.tokenizer.text_bytes(token) is None for token in prompt.ids)
        if body.max_tokens:
            prompt.unfinished = unfinished_character(b"".join([model.token_names[token] for token in prompt.ids[-3:]]))
        if body.echo:
            _add_echo(model, prompt, given, with_offsets=body.logprobs is not None)
        if len(prompt.offsets) > 1:
            prompt.scoring = _scoring(prompt.ids, min(body.logprobs or 0, model.vocabulary), scope)
    return _order(model, body, prompts, body.max_tokens, body.logprobs, scope)


def chat_order(model: ServedModel, reply_limit: int, identity: Identity, body: ChatBody) -> Order:
    _check_model(model, body)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    ids = chat_ids(model, body, 1 if max_tokens is None else max_tokens)
    logprob_bytes = (1 + body.top_logprobs) * limits.CHAT_LOGPROB_BYTES if body.logprobs else 0
    step_bytes = body.n * (limits.TOKEN_BYTES + logprob_bytes)
    if max_tokens is None:
        max_tokens = max(1, min(model.context - len(ids), reply_limit // step_bytes))
    _check_reply(max_tokens * step_bytes, reply_limit, "top_logprobs, n or max_tokens")
    prompts = [Prompt(ids, opens_text=not body.continue_final_message)]
    top_logprobs = body.top_logprobs if body.logprobs else None
    return _order(model, body, prompts, max_tokens, top_logprobs, cache_scope(identity, body))


def _check_model(model: ServedModel, body: Body) -> None:
    if body.model not in (None, model.name):
        message = f"the model {quoted(body.model)} is not served here; ask for {model.name}"
        raise ApiError(404, message, param="model", code="model_not_found")


def _check_reply(size: int, limit: int, fields: str) -> None:
    if size > limit:
        message = f"the reply could take {size} bytes, and the server's limit is {limit}; lower {fields}"
        raise ApiError(400, message, code="reply_too_large")


def _echo_bytes(model: ServedModel, given: str | list[int]) -> int:
    return len(given.encode()) if isinstance(given, str) else sum(len(model.token_names[token]) for token in given)


def _add_echo(model: ServedModel, prompt: Prompt, given: str | list[int], *, with_offsets: bool) -> None:
    """Ids are spelled from their bytes, since a tokenizer's decoder lets one cut character spoil its neighbours."""
    names = [model.token_names[token] for token in prompt.ids]
    if isinstance(given, str):
        prompt.echo, prompt.offsets = given, token_offsets(given, names) if with_offsets else []
        return
    if model.token_texts[prompt.ids[0]]:
        names[0] = model.tokenizer.opening_bytes(prompt.ids[0])
    prompt.echo = b"".join(names).removesuffix(prompt.unfinished).decode(errors="replace")
    cursor = Cursor()
    prompt.offsets = [cursor.advance(name) for name in names] if with_offsets else []


def _scoring(ids: list[int], top_logprobs: int, scope: str) -> _core.RequestSpec:
    spec = _core.RequestSpec()
    spec.prompt, spec.scored_positions = ids, list(range(len(ids) - 1))
    spec.logprobs, spec.top_logprobs, spec.cache_scope = True, top_logprobs, scope
    return spec


def _options(model: ServedModel, body: Body, max_tokens: int, top_logprobs: int | None) -> dict[str, Any]:
    """In the terms of `Model.generate`."""
    temperature = model.defaults.get("temperature", 1) if body.temperature is None else body.temperature
    options = {"max_new_tokens": max_tokens, "seed": body.seed, "repetition_penalty": body.repetition_penalty}
    options |= {"logprobs": top_logprobs is not None, "top_logprobs": top_logprobs, "do_sample": False}
    if temperature >= _COLDEST:
        options |= {"do_sample": True, "temperature": temperature}
        options |= {"top_k": body.top_k, "top_p": body.top_p, "min_p": body.min_p}
    return {name: value for name, value in options.items() if value is not None}


def _order(
    model: ServedModel, body: Body, prompts: list[Prompt], max_tokens: int, top_logprobs: int | None, scope: str
) -> Order:
    check_ids(model, list(body.logit_bias), "logit_bias")
    top_logprobs = top_logprobs and min(top_logprobs, model.vocabulary)
    stops = model.default_stops if body.stop is None else body.stop
    # Special tokens are not in the text, so a stop string that names one can only mean the token.
    end_tokens = [model.special_tokens[stop] for stop in stops if stop in model.special_tokens]
    turn_ends = model.tokenizer.chat_end_tokens if isinstance(body, ChatBody) else []
    options = _options(model, body, max_tokens, top_logprobs)

    with blaming_defaults(model.defaults, options):
        settings = Settings(model.defaults, options, model.spec)
        ids, count = [prompt.ids for prompt in prompts], body.n if max_tokens else 0
        requests = settings.requests(ids, model.tokenizer, extra_end_tokens=turn_ends, count=count)
    for index, spec in enumerate(requests):
        spec.cache_scope = scope
        spec.end_tokens += end_tokens
        spec.stop_at(stops, model.token_table)
        spec.stops_span_prompt = False
        spec.drops_first_space = model.drops_first_space and prompts[index // body.n].opens_text
        spec.sampling.presence_penalty = body.presence_penalty
        spec.sampling.frequency_penalty = body.frequency_penalty
        spec.logit_bias = body.logit_bias
    stop_bytes = [stop.encode() for stop in stops]
    return Order(prompts, body.n, requests, stop_bytes, top_logprobs, body.stream, body.stream_options.include_usage)
