"""Control tokens in a rendered chat: where they are spelled, and how to encode only some of them as tokens."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import tokenizers

from shardwise.errors import InputError


class Marker(NamedTuple):
    """A control token's spelling in a text, without the white space that the token takes in."""

    token: int
    start: int
    end: int


def _with_added_tokens(model: Any, normalizer: Any, added: dict[int, Any]) -> tuple[Any, dict[int, int]]:
    """A tokenizer that shares `model`, and the original of each id that it gave an added token."""
    tokenizer: Any = tokenizers.Tokenizer(model)
    if normalizer is not None:
        tokenizer.normalizer = normalizer
    tokenizer.add_tokens(list(added.values()))
    return tokenizer, {tokenizer.token_to_id(token.content): index for index, token in added.items()}


def _respelled(token: Any, content: str) -> Any:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return tokenizers.AddedToken(content, **flags)


class Markers:
    """Nothing here changes after it is made, so threads may share it."""

    def __init__(self, pretrained: Any, control: Collection[int]) -> None:
        self._control = frozenset(control)
        self._backend = pretrained.backend_tokenizer if pretrained.is_fast else None
        normalizer = self._backend.normalizer if self._backend else None
        added = {index: _respelled(token, token.content) for index, token in pretrained.added_tokens_decoder.items()}
        self.names = {index: added[index].content for index in control}

        # A vocabulary of one word makes a single token of all the text between two added tokens.
        secret = secrets.token_hex(16)
        one_word = tokenizers.models.WordLevel({secret: 0}, unk_token=secret)
        self._finder, self._found_ids = _with_added_tokens(one_word, normalizer, added)

        # In this twin of the tokenizer each control token answers only to a name that no message can know.
        self._aliases = {index: f"[{secret}{index}]" for index in control}
        self._unknown = pretrained.unk_token_id
        if self._backend:
            added |= {index: _respelled(added[index], alias) for index, alias in self._aliases.items()}
            self._twin, self._twin_ids = _with_added_tokens(self._backend.model, normalizer, added)
            if self._backend.pre_tokenizer is not None:
                self._twin.pre_tokenizer = self._backend.pre_tokenizer

    def find(self, text: str) -> list[Marker]:
        """As the tokenizer finds them, so also where only its normalizer forms the spelling."""
        (encoding,) = self._finder.encode_batch([text])  # Unlike encode, this lets other threads run.
        markers = []
        for found, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (token := self._found_ids.get(found, -1)) in self._control:
                spelling = text[start:end]
                core = spelling.strip() or spelling
                first = start + spelling.index(core)
                markers.append(Marker(token, first, first + len(core)))
        return markers

    def count(self, ids: Iterable[int]) -> int:
        """The unknown token does not count, since plain text can make it."""
        return sum(token in self._control and token != self._unknown for token in ids)

    def encode(self, text: str, markers: Sequence[Marker]) -> list[int]:
        """The ids of a text in which only `markers` are control tokens."""
        if self._backend is None:
            raise InputError(
                "a message spells a control token, which the model's Python tokenizer cannot encode as text; "
                "remove the spelling, or give the model a tokenizer.json"
            )
        pieces, place = [], 0
        for marker in markers:
            pieces += [text[place : marker.start], self._aliases[marker.token]]
            place = marker.end
        (encoding,) = self._twin.encode_batch(["".join([*pieces, text[place:]])])
        ids = []
        for token in encoding.ids:
            if token in self._twin_ids:
                ids.append(self._twin_ids[token])
            elif self.count([token]):  # A vocabulary may hold a control token as an ordinary piece too.
                ids += [piece.id for letter in self.names[token] for piece in self._backend.model.tokenize(letter)]
            else:
                ids.append(token)
        if self.count(ids) != self.count(marker.token for marker in markers):
            raise InputError("a message spells a control token that the model has no other tokens for; remove it")
        return ids
