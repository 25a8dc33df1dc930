"""What surrounds a text or a pair of texts, either the tokenizer's special tokens or a chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwise.embedding.recipe import TextRules
from shardwise.errors import ConfigError, InputError
from shardwise.text import Tokenizer

_CHARACTERS_A_TOKEN = 8  # A first guess at how much of a long text fills the limit.
_CUT = 128  # More than the tokens that a cut can change. WordPiece splits words of up to 100 characters.


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: list[int]
    types: list[int] | None = None
    is_cut: bool = False
    prompt_length: int = 0  # The leading ids that pooling may leave out.


@dataclass(frozen=True, slots=True)
class Part:
    """A text and its ids, or as much of both as a model could read."""

    text: str
    ids: list[int]


class Splitter:
    """Turns texts into ids without special tokens, in a time that depends on the limit and not on their length."""

    def __init__(self, pretrained: Any) -> None:
        self._backend = pretrained.backend_tokenizer
        self._keeps_end = pretrained.truncation_side == "left"

    def cut(self, whole: Any, length: int) -> Any:
        """Of a text or of ids, on the tokenizer's side."""
        return whole[max(len(whole) - length, 0) :] if self._keeps_end else whole[:length]

    def parts(self, texts: Sequence[str], limit: int) -> list[Part]:
        parts: dict[int, Part] = {}
        waiting, length = list(range(len(texts))), (limit + _CUT) * _CHARACTERS_A_TOKEN
        while waiting:
            pieces = [self.cut(texts[index], length) for index in waiting]
            encodings = self._backend.encode_batch_fast(pieces, add_special_tokens=False)
            parts |= {i: Part(piece, each.ids) for i, piece, each in zip(waiting, pieces, encodings, strict=True)}
            waiting = [i for i in waiting if len(texts[i]) > length and len(parts[i].ids) <= limit + _CUT]
            length *= 2
        return list(parts.values())


def _shares(lengths: Sequence[int], room: int) -> list[int]:
    """transformers' "longest_first": the shorter text keeps up to half of the room, and the longer gets the rest."""
    if len(lengths) == 1:
        return [room]
    short = min(*lengths, room // 2)
    return [room - short, short] if lengths[0] > lengths[1] else [short, room - short]


class SpecialTokenFrame:
    """Learnt from one sample, so that a query is split once for all of its documents."""

    def __init__(self, pretrained: Any, splitter: Splitter, texts: int, *, has_types: bool) -> None:
        self._splitter, self._has_types = splitter, has_types
        self._special_ids = frozenset(pretrained.all_special_ids)
        sample = pretrained.backend_tokenizer.encode(*["a"] * texts)
        places = [place for place, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        if not places:
            raise ConfigError("the model's tokenizer gives no token for the text 'a'; restore its files")
        each = len(places) // texts
        starts, ends = [*places[::each], len(sample.ids)], [0, *(place + 1 for place in places[each - 1 :: each])]
        # What comes before each text, and after the last.
        self._gaps = [(sample.ids[a:b], sample.type_ids[a:b]) for a, b in zip(ends, starts, strict=True)]
        self._text_types = [sample.type_ids[start] for start in starts[:-1]]
        self.size = len(sample.ids) - len(places)
        self.opening, self.closing = self._gaps[0][0], self._gaps[-1][0]

    def prefix(self, prompt: str) -> str:
        return prompt

    def prompt_length(self, prompt: str, limit: int) -> int:
        if not prompt:
            return 0
        ids = [*self.opening, *self._splitter.parts([prompt], limit)[0].ids, *self.closing][-limit:]
        return len(ids) - bool(ids and ids[-1] in self._special_ids)

    def tokens(self, parts: Sequence[Part], prompt: str, limit: int) -> Tokens:
        lengths = [len(part.ids) for part in parts]
        is_cut = sum(lengths) + self.size > limit
        ids, types = map(list, self._gaps[0])
        shares = _shares(lengths, limit - self.size) if is_cut else lengths
        for part, share, kind, gap in zip(parts, shares, self._text_types, self._gaps[1:], strict=True):
            kept = self._splitter.cut(part.ids, share)
            ids += kept + gap[0]
            types += [kind] * len(kept) + gap[1]
        return Tokens(ids, types if self._has_types and any(types) else None, is_cut)


class ChatFrame:
    """The prompt is the system's message. A text is the user's, and a pair has the roles "query" and "document"."""

    def __init__(self, tokenizer: Tokenizer, splitter: Splitter, texts: int, rules: TextRules) -> None:
        self._tokenizer, self._splitter, self._rules = tokenizer, splitter, rules
        self._roles = ("user",) if texts == 1 else ("query", "document")
        self.opening: list[int] = []
        try:
            samples = [self._encode(["0"] * count + ["1 2"] * (texts - count), "") for count in range(texts + 1)]
            self.closing = self._ending("")
        except InputError as error:
            raise ConfigError(
                f"cannot use the model's chat template for {' and '.join(self._roles)}: {error}"
            ) from None
        if len(set(map(tuple, samples))) < len(samples):
            raise ConfigError(
                f"the model's chat template leaves out messages whose role is {' or '.join(self._roles)}; "
                "save the model with a template that writes them, or with none"
            )
        self.size = len(self.closing)

    def _encode(self, texts: Sequence[str], prompt: str) -> list[int]:
        turns = [("system", prompt)] * bool(prompt) + list(zip(self._roles, texts, strict=True))
        is_structured = self._rules.message_format == "structured"
        return self._tokenizer.encode_chat(
            [{"role": r, "content": [{"type": "text", "text": text}] if is_structured else text} for r, text in turns],
            add_generation_prompt=self._rules.add_generation_prompt,
            template_arguments=self._rules.template_arguments,
        )

    def _ending(self, prompt: str) -> list[int]:
        """The ids that follow any text. The model answers after them, so a cut must leave them."""
        one, other = (self._encode([text] * len(self._roles), prompt) for text in ("0", "1 2 3 4"))
        count = next((n for n, (a, b) in enumerate(zip(one[::-1], other[::-1], strict=False)) if a != b), 0)
        return one[len(one) - count :]

    def prefix(self, prompt: str) -> str:
        return ""

    def prompt_length(self, prompt: str, limit: int) -> int:
        return 0

    def tokens(self, parts: Sequence[Part], prompt: str, limit: int) -> Tokens:
        ids = self._encode([part.text for part in parts], prompt)
        if len(ids) <= limit:
            return Tokens(ids)
        ending = (self._ending(prompt) if prompt else self.closing)[-limit:]
        return Tokens(self._splitter.cut(ids, limit)[: limit - len(ending)] + ending, is_cut=True)
