"""From a request's fields to work for the engine. This takes time, so it runs beside the event loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from shardwise import _core
from shardwise.generation import Settings, blaming_defaults
from shardwise.server.errors import ApiError, quoted
from shardwise.server.schema import Body, ChatBody, CompletionBody, parse
from shardwise.server.served import ServedModel
from shardwise.server.transcript import token_offsets

_COLDEST = 1e-5  # Lower temperatures are greedy, before float32 rounds them to zero.


@dataclass
class Prompt:
    ids: list[int]
    echo: str | None = None
    offsets: list[int] = field(default_factory=list)  # Of each token in `echo`, if it comes with logprobs.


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


def completion_order(model: ServedModel, content: bytes) -> Order:
    body = parse(CompletionBody, content)
    _check_model(model, body)
    prompts = []
    for given in body.prompt:
        ids = _encode(model, model.tokenizer.encode, given, "prompt") if isinstance(given, str) else given
        _check_prompt(model, ids, body.max_tokens, "prompt")
        prompt = Prompt(ids)
        if body.echo:
            prompt.echo = given if isinstance(given, str) else model.tokenizer.decode(ids, special=True)
            if body.logprobs is not None:
                prompt.offsets = token_offsets(prompt.echo, [model.token_names[token] for token in ids])
        prompts.append(prompt)
    return _order(model, body, prompts, body.max_tokens, body.logprobs)


def chat_order(model: ServedModel, content: bytes) -> Order:
    body = parse(ChatBody, content)
    _check_model(model, body)
    if not model.tokenizer.has_chat_template:
        message = f"{model.name} has no chat template; use /v1/completions, or serve a model that was tuned for chat"
        raise ApiError(400, message, param="messages")
    text = model.tokenizer.render_chat([message.for_template() for message in body.messages])
    ids = _encode(model, model.tokenizer.encode_rendered, text, "messages")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    _check_prompt(model, ids, 1 if max_tokens is None else max_tokens, "messages")
    max_tokens = model.context - len(ids) if max_tokens is None else max_tokens
    return _order(model, body, [Prompt(ids)], max_tokens, body.top_logprobs if body.logprobs else None)


def _check_model(model: ServedModel, body: Body) -> None:
    if body.model not in (None, model.name):
        message = f"the model {quoted(body.model)} is not served here; ask for {model.name}"
        raise ApiError(404, message, param="model", code="model_not_found")


def _too_long(model: ServedModel, param: str, asked: str) -> ApiError:
    capped = " (all that the server's KV cache holds)" if model.context < model.model_context else ""
    message = f"the maximum context length is {model.context} tokens{capped}, and {asked}"
    return ApiError(400, message, param=param, code="context_length_exceeded")


def _encode(model: ServedModel, encode: Callable[[str], list[int]], text: str, param: str) -> list[int]:
    """Gives up on a long text once a part of it overflows the context, so a refusal costs little however long it is."""
    slack = 256  # A cut changes only the tokens next to it.
    length = 5 * (model.context + slack)
    while 2 * length < len(text):
        if len(encode(text[:length])) > model.context + slack:
            raise _too_long(model, param, f"the prompt's {len(text)} characters make more; shorten it")
        length *= 2
    return encode(text)


def _check_ids(model: ServedModel, ids: list[int], param: str) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < model.vocabulary:
            message = f"{param} holds the token id {quoted(token)}; use ids from 0 to {model.vocabulary - 1}"
            raise ApiError(400, message, param=param, code="invalid_value")


def _check_prompt(model: ServedModel, ids: list[int], max_tokens: int, param: str) -> None:
    if not ids:
        raise ApiError(400, "the prompt is empty; give at least one token", param=param, code="invalid_value")
    if len(ids) + max_tokens > model.context:
        room = model.context - len(ids)
        advice = f"shorten it, or set max_tokens to {room} or less" if room > 0 else "shorten it"
        raise _too_long(model, param, f"the prompt has {len(ids)} and needs room for {max_tokens} more; {advice}")
    _check_ids(model, ids, param)


def _options(model: ServedModel, body: Body, max_tokens: int, top_logprobs: int | None) -> dict[str, Any]:
    """In the terms of `Model.generate`."""
    temperature = model.defaults.get("temperature", 1) if body.temperature is None else body.temperature
    options = {"max_new_tokens": max_tokens, "seed": body.seed, "repetition_penalty": body.repetition_penalty}
    options |= {"logprobs": top_logprobs is not None, "top_logprobs": top_logprobs, "do_sample": False}
    if temperature >= _COLDEST:
        options |= {"do_sample": True, "temperature": temperature}
        options |= {"top_k": body.top_k, "top_p": body.top_p, "min_p": body.min_p}
    return {name: value for name, value in options.items() if value is not None}


def _order(model: ServedModel, body: Body, prompts: list[Prompt], max_tokens: int, top_logprobs: int | None) -> Order:
    _check_ids(model, list(body.logit_bias), "logit_bias")
    top_logprobs = top_logprobs and min(top_logprobs, model.vocabulary)
    stops = model.default_stops if body.stop is None else body.stop
    # Special tokens are not in the text, so a stop string that names one can only mean the token.
    end_tokens = [model.special_tokens[stop] for stop in stops if stop in model.special_tokens]
    options = _options(model, body, max_tokens, top_logprobs)

    with blaming_defaults(model.defaults, options):
        settings = Settings(model.defaults, options, model.spec)
        ids = [prompt.ids for prompt in prompts]
        requests = settings.requests(ids, model.tokenizer, count=body.n) if max_tokens else []
    for spec in requests:
        spec.end_tokens += end_tokens
        spec.stop_at(stops, model.token_table)
        spec.stops_span_prompt = False
        spec.sampling.presence_penalty = body.presence_penalty
        spec.sampling.frequency_penalty = body.frequency_penalty
        spec.logit_bias = body.logit_bias
    stop_bytes = [stop.encode() for stop in stops]
    return Order(prompts, body.n, requests, stop_bytes, top_logprobs, body.stream, body.stream_options.include_usage)
