"""From a request's fields to work for the engine. This takes time, so it runs beside the event loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwise import _core
from shardwise.generation import Settings, blaming_defaults
from shardwise.generation.adapters import adapter_number
from shardwise.generation.scoring import scoring_request
from shardwise.server import limits
from shardwise.server.constraints import constrain, constraint_of
from shardwise.server.errors import ApiError
from shardwise.server.prompts import check_ids, completion_ids
from shardwise.server.routes import Context
from shardwise.server.schema import CompletionBody, Sampling
from shardwise.server.served import ServedModel
from shardwise.server.transcript import Cursor, token_offsets, unfinished_character
from shardwise.tools import ReplyParser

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
    stop_tokens: Sequence[int]  # The client's end tokens that have text, which is left out.
    parsers: Sequence[ReplyParser | None] = ()  # For each choice of a chat, where it can hold more than text.
    add_grammar: Callable[[], None] | None = None  # Compiles one, and gives it to the requests.

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def longest_prompt(self) -> int:
        return max(len(prompt.ids) for prompt in self.prompts)


def completion_order(context: Context, body: CompletionBody) -> Order:
    model = context.model
    prompts = [Prompt(completion_ids(model, given, body.max_tokens)) for given in body.prompt]
    # A token's own logprob is written twice: in its list, and among the alternatives.
    logprob_bytes = 0 if body.logprobs is None else (2 + body.logprobs) * limits.COMPLETION_LOGPROB_BYTES
    size = len(prompts) * body.max_tokens * (limits.TOKEN_BYTES + logprob_bytes)
    if body.echo:
        text, tokens = sum(_echo_bytes(model, given) for given in body.prompt), sum(len(p.ids) for p in prompts)
        size += text + tokens * logprob_bytes
        if logprob_bytes:
            size += 2 * max(0, text - tokens * limits.TOKEN_BYTES)
    check_reply(body.n * size, context.limits.reply_bytes, "logprobs, n, max_tokens or the number of prompts")

    scope = context.cache_scope(body)
    for given, prompt in zip(body.prompt, prompts, strict=True):
        prompt.opens_text = all(model.tokenizer.text_bytes(token) is None for token in prompt.ids)
        if body.max_tokens:
            prompt.unfinished = unfinished_character(b"".join([model.token_names[token] for token in prompt.ids[-3:]]))
        if body.echo:
            _add_echo(model, prompt, given, with_offsets=body.logprobs is not None)
        if len(prompt.offsets) > 1:
            prompt.scoring = _scoring(model, prompt.ids, min(body.logprobs or 0, model.vocabulary), scope)
    order = make_order(context, body, prompts, body.max_tokens, body.logprobs)
    if constraint := constraint_of(body):
        requests = order.requests
        order.add_grammar = lambda: constrain(model, body, requests, f"start: {constraint.rule()}", constraint.param)
    return order


def check_reply(size: int, limit: int, fields: str) -> None:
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


def _scoring(model: ServedModel, ids: list[int], top_logprobs: int, scope: str) -> _core.RequestSpec:
    spec = scoring_request(ids, 1, top_logprobs, adapter_number(model.spec, model.adapter))
    spec.cache_scope = scope
    return spec


def _options(model: ServedModel, body: Sampling, max_tokens: int, top_logprobs: int | None) -> dict[str, Any]:
    """In the terms of `Model.generate`."""
    temperature = model.defaults.get("temperature", 1) if body.temperature is None else body.temperature
    options: dict[str, Any] = {"adapter": model.adapter}
    options |= {"max_new_tokens": max_tokens, "seed": body.seed, "repetition_penalty": body.repetition_penalty}
    options |= {"logprobs": top_logprobs is not None, "top_logprobs": top_logprobs, "do_sample": False}
    options |= {"min_new_tokens": body.min_tokens, "eos_token_id": [] if body.ignore_eos else None}
    if temperature >= _COLDEST:
        options |= {"do_sample": True, "temperature": temperature}
        options |= {"top_k": body.top_k and max(0, body.top_k), "top_p": body.top_p, "min_p": body.min_p}
    return {name: value for name, value in options.items() if value is not None}


def make_order(
    context: Context,
    body: Sampling,
    prompts: list[Prompt],
    max_tokens: int,
    top_logprobs: int | None,
    *,
    turn_ends: Sequence[int] = (),
) -> Order:
    model, scope = context.model, context.cache_scope(body)
    check_ids(model, list(body.logit_bias), "logit_bias")
    check_ids(model, body.stop_token_ids, "stop_token_ids")
    if body.min_tokens > max_tokens:
        message = f"min_tokens={body.min_tokens} is more than the {max_tokens} tokens that the reply may have; lower it"
        raise ApiError(400, message, param="min_tokens", code="invalid_value")
    top_logprobs = top_logprobs and min(top_logprobs, model.vocabulary)
    stops = model.default_stops if body.stop is None else body.stop
    # Special tokens are not in the text, so a stop string that names one can only mean the token.
    end_tokens = [model.special_tokens[stop] for stop in stops if stop in model.special_tokens]
    options = _options(model, body, max_tokens, top_logprobs)

    with blaming_defaults(model.defaults, options):
        settings = Settings(model.defaults, options, model.spec)
        ids, count = [prompt.ids for prompt in prompts], body.n if max_tokens else 0
        requests = settings.requests(ids, model.tokenizer, extra_end_tokens=turn_ends, count=count)
    for index, spec in enumerate(requests):
        spec.cache_scope = scope
        spec.end_tokens += end_tokens + body.stop_token_ids
        spec.stop_at(stops, model.token_table)
        spec.stops_span_prompt = False
        spec.drops_first_space = model.drops_first_space and prompts[index // body.n].opens_text
        spec.sampling.presence_penalty = body.presence_penalty
        spec.sampling.frequency_penalty = body.frequency_penalty
        spec.logit_bias = body.logit_bias
    stop_bytes = [stop.encode() for stop in stops]
    stop_tokens = [token for token in body.stop_token_ids if model.token_texts[token]]
    return Order(prompts, body.n, requests, stop_bytes, top_logprobs, body.stream, stop_tokens)
