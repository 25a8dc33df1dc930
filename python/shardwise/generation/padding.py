"""Finds the padding in prompts of ids that come without a mask."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise._util import arguments
from shardwise.errors import InputError
from shardwise.generation.options import token_ids
from shardwise.text import Tokenizer


def _run(ids: Iterable[int], token: int) -> int:
    return sum(1 for _ in itertools.takewhile(token.__eq__, ids))


def _ends(ids: Sequence[int], token: int) -> tuple[int, int]:
    """How often the token stands at the start, and at the end."""
    return _run(ids, token), _run(reversed(ids), token)


@dataclass(frozen=True)
class Padding:
    """Only the ends of a prompt count, since many models give the pad id another meaning too, such as <unk>."""

    token: int | None = None
    boundaries: Collection[int] = ()  # Start and end tokens, which may be text or padding.

    @classmethod
    def of(cls, defaults: Mapping[str, Any], given: Mapping[str, Any], tokenizer: Tokenizer | None) -> "Padding":
        token = given.get("pad_token_id", defaults.get("pad_token_id", tokenizer and tokenizer.pad_token))
        if token is None and "pad_token_id" in given:
            return cls()
        ends = (settings.get("eos_token_id") for settings in (defaults, given))
        own, chosen = ([] if end is None else token_ids("eos_token_id", end) for end in ends)
        token = None if token is None else arguments.integer("pad_token_id", token)
        boundaries = {*own, *(tokenizer.boundary_tokens if tokenizer else ()), *(end for end in chosen if end == token)}
        return cls(token, boundaries)

    def kept(self, ids: Sequence[int], first_row: Sequence[int] | None) -> slice:
        """The part that is no padding. Raises where padding cannot be told from text.

        `first_row` is that of the prompt's batch, or None if the batch is ragged, and so has not been padded.
        """
        if first_row is not None:
            for token in self.boundaries:
                self._refuse_doubtful(ids, first_row, token)
        if self.token is None or self.token in self.boundaries or len(ids) <= 1:
            return slice(None)
        before, after = _ends(ids, self.token)
        if before == len(ids):
            raise InputError(
                f"the prompt holds only the pad token {self.token}; "
                "add other tokens, or pass pad_token_id=None to read it"
            )
        return slice(before, len(ids) - after)

    def _refuse_doubtful(self, ids: Sequence[int], first_row: Sequence[int], token: int) -> None:
        ends = _ends(ids, token)
        if max(ends) > 1 or (token == self.token and ends != _ends(first_row, token) and len(ids) > 1):
            raise InputError(
                f"a prompt begins or ends with id {token}, which may be padding, or the start or end of a text; "
                "pass an attention_mask, or pad_token_id=None to have every id read"
            )
