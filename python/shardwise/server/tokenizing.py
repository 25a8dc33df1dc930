"""The routes /tokenize and /detokenize, in vLLM's shapes."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from shardwise.server.chat import counting_work
from shardwise.server.chat_schema import Conversation, Messages
from shardwise.server.completions import conversation_request
from shardwise.server.errors import ApiError
from shardwise.server.prompts import check_ids, within_context
from shardwise.server.routes import Context, Prepared, Ready, Route
from shardwise.server.schema import FieldError, Object, Sampling


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Messages = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_one(self) -> "TokenizeBody":
        if self.prompt is None and not self.messages:
            raise FieldError("prompt", "is missing; add it, or messages", "missing_required_parameter")
        if self.prompt is not None and (of_chat := self.model_fields_set & Conversation.model_fields.keys()):
            raise FieldError(min(of_chat), "belongs to a chat; leave out either it or prompt")
        if self.messages and self.add_special_tokens:
            message = "cannot be true for messages, whose template writes those tokens; leave it out"
            raise FieldError("add_special_tokens", message, "unsupported_parameter")
        return self


class DetokenizeBody(Object):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


def _tokenize(context: Context, body: TokenizeBody) -> Prepared:
    model = context.model

    def answer(ids: list[int]) -> Ready:
        names = model.tokenizer.token_names(ids) if body.return_token_strs else None
        return Ready({"count": len(ids), "max_model_len": model.context, "tokens": ids, "token_strs": names})

    if body.prompt is None:
        return counting_work(context, conversation_request(body, Sampling()), answer)
    with within_context(model, "prompt"):
        special = body.add_special_tokens is not False
        return answer(model.tokenizer.encode(body.prompt, limit=model.longest_text, add_special_tokens=special))


def _detokenize(context: Context, body: DetokenizeBody) -> Ready:
    model = context.model
    if len(body.tokens) > model.longest_text:
        message = f"tokens holds {len(body.tokens)} ids; send at most {model.longest_text} at a time"
        raise ApiError(400, message, param="tokens", code="invalid_value")
    check_ids(model, body.tokens, "tokens")
    return Ready({"prompt": model.tokenizer.decode(body.tokens, special=True)})


ROUTES: list[Route[Any]] = [
    Route("/tokenize", TokenizeBody, _tokenize, generates=False),
    Route("/detokenize", DetokenizeBody, _detokenize, generates=False),
]
