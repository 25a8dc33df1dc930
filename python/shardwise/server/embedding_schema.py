"""The bodies of /v1/embeddings and /v1/rerank."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from shardwise.server.schema import Body, Count, Object

MAX_INPUTS = 2048  # Texts or documents of one request. It is OpenAI's limit.


class InputBody(Body):
    prompt_name: str | None = None  # Text Embeddings Inference's.
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # vLLM's. -1 is the model's limit.

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keep_some(cls, count: int) -> int:
        if count == 0:
            raise ValueError("give the tokens to keep, or -1 for as many as the model reads")
        return count


class EmbeddingBody(InputBody):
    input: list[Any]  # All texts, or all lists of ids.
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _list_inputs(cls, given: Any) -> list[Any]:
        is_several = isinstance(given, list) and not (given and isinstance(given[0], int))
        inputs: list[Any] = given if is_several else [given]
        if not 1 <= len(inputs) <= MAX_INPUTS:
            raise ValueError(f"it holds {len(inputs)} inputs; send 1 to {MAX_INPUTS} at a time")
        kinds = set(map(type, inputs))
        if kinds != {str} and (kinds != {list} or not all(set(map(type, ids)) <= {int} for ids in inputs)):
            raise ValueError("give text, a list of texts, a list of token ids, or a list of those lists")
        return inputs


class Document(Object):
    text: str


class RerankBody(InputBody):
    query: str
    documents: Annotated[list[Document], Field(fail_fast=True)]
    top_n: Count = 0  # As in vLLM, 0 is all.
    return_documents: bool = True

    @field_validator("documents", mode="before")
    @classmethod
    def _wrap_texts(cls, given: Any) -> list[Any]:
        if not isinstance(given, list) or len(given) > MAX_INPUTS:
            raise ValueError(f"give a list of at most {MAX_INPUTS} texts")
        return [each if isinstance(each, dict) else {"text": each} for each in given]
