"""A request's prompts as token ids that fit the model."""

import contextlib
from collections.abc import Iterator

from shardwise.server.errors import ApiError, quoted
from shardwise.server.served import ServedModel
from shardwise.text import PromptTooLongError


def completion_ids(model: ServedModel, prompt: str | list[int], max_tokens: int) -> list[int]:
    with within_context(model, "prompt"):
        ids = model.tokenizer.encode(prompt, limit=model.context) if isinstance(prompt, str) else prompt
    check_prompt(model, ids, max_tokens, "prompt")
    return ids


def check_ids(model: ServedModel, ids: list[int], param: str) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < model.vocabulary:
            message = f"{param} holds the token id {quoted(token)}; use ids from 0 to {model.vocabulary - 1}"
            raise ApiError(400, message, param=param, code="invalid_value")


def _too_long(model: ServedModel, param: str, asked: str) -> ApiError:
    message = f"the maximum context length is {model.context} tokens{model.context_note}, and {asked}"
    return ApiError(400, message, param=param, code="context_length_exceeded")


@contextlib.contextmanager
def within_context(model: ServedModel, param: str) -> Iterator[None]:
    try:
        yield
    except PromptTooLongError as error:
        raise _too_long(model, param, f"the prompt's {error.characters} characters make more; shorten it") from None


def check_prompt(model: ServedModel, ids: list[int], max_tokens: int, param: str, limit: str = "max_tokens") -> None:
    """`param` and `limit` are the route's names for the prompt and for `max_tokens`."""
    if not ids:
        raise ApiError(400, "the prompt is empty; give at least one token", param=param, code="invalid_value")
    if len(ids) + max_tokens > model.context:
        room = model.context - len(ids)
        advice = f"shorten it, or set {limit} to {room} or less" if room > 0 else "shorten it"
        raise _too_long(model, param, f"the prompt has {len(ids)} and needs room for {max_tokens} more; {advice}")
    check_ids(model, ids, param)
