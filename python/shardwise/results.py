"""What a model returns."""

from dataclasses import dataclass, field
from typing import Literal

from shardwise import _core


@dataclass(frozen=True)
class Completion:
    """New tokens: all of them from `generate`, the newest from `stream`."""

    text: str | None
    """Without special tokens. None if the model has no tokenizer."""

    token_ids: list[int]
    """The end token, or the token that completed a stop string, is the last."""

    logprobs: list[float] | None
    """Of each token, before any penalty, temperature or filter. Needs `logprobs=True`."""

    top_logprobs: list[dict[int, float]] | None
    """The likeliest ids at each step, likeliest first. Needs `top_logprobs=K`."""

    finish_reason: Literal["stop", "length"] | None
    """None while a stream has more to come."""

    drafted_tokens: int = field(default=0, compare=False)
    """The drafts that were checked for the request so far. It varies with the load, so `==` leaves it out."""

    accepted_tokens: int = field(default=0, compare=False)
    """Those of them that became tokens."""

    reasoning: str | None = None
    """What a model that reasons wrote before a chat's constrained reply. Any other reply has it in `text`."""


@dataclass(frozen=True)
class Score:
    """How likely a completion is after its prompt, from `score`."""

    token_ids: list[int]
    """The completion's."""

    logprobs: list[float]
    """Of each token, given the prompt and the tokens before it."""

    top_logprobs: list[dict[int, float]] | None
    """The likeliest ids in each token's place, likeliest first. Needs `top_logprobs=K`."""


@dataclass(frozen=True)
class RankMemory:
    """The bytes that one rank holds on its device."""

    weights: int
    kv_cache: int
    workspace: int
    host_weights: int = 0  # A GPU rank's weights that lie in host memory instead: offloaded ones, and n-gram tables.

    @classmethod
    def _of(cls, use: _core.MemoryUse) -> "RankMemory":
        return cls(use.weights, use.kv_cache, use.workspace, use.host_weights)
