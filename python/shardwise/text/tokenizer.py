"""transformers' tokenizer, as the engine and the server need it."""

import functools
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise import _core
from shardwise._util import arguments
from shardwise.errors import ConfigError, InputError
from shardwise.grammar import Compiler
from shardwise.text.files import has_tokenizer, load_pretrained
from shardwise.text.media import ChatImages

if TYPE_CHECKING:
    from shardwise.text.chat import ChatTemplate

_PIECE = 2**16  # Characters that are counted at a time. A tokenizer takes some 200 bytes for each.
_CUT = 64  # The most tokens that a cut in a text adds, since it changes only the tokens next to it.


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    codes = {byte: byte for byte in printable} | {0x100 + index: byte for index, byte in enumerate(others)}
    return {chr(code): bytes([byte]) for code, byte in codes.items()}


_ALPHABET = _byte_alphabet()


class PromptTooLongError(InputError):
    """A text was refused before all of it was turned into tokens."""

    def __init__(self, characters: int, limit: int) -> None:
        super().__init__(characters, limit)
        self.characters, self._limit = characters, limit

    def __str__(self) -> str:
        return f"the prompt has {self.characters} characters, but the context holds {self._limit} tokens; shorten it"


class Tokenizer:
    """Any number of threads may use it at once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        self._spellings: dict[int, bytes] = {}
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()
        tokenizer.encode("")  # The first call switches off the file's padding and truncation, and must not be shared.

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer | None":
        return cls(load_pretrained(folder)) if has_tokenizer(folder) else None

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def chat_end_tokens(self) -> list[int]:
        """What closes a turn, whichever end token the model's config names."""
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    @property
    def pad_token(self) -> int | None:
        token: int | None = self._tokenizer.pad_token_id
        return token

    @property
    def boundary_tokens(self) -> list[int]:
        """The start and the end token."""
        return [token for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id) if token is not None]

    def encode(self, text: str, *, limit: int | None = None, add_special_tokens: bool = True) -> list[int]:
        """A prompt is the caller's own markup, so it may spell special tokens.

        A text that is far beyond `limit` tokens is refused early. One that is near it is encoded.
        """
        self._refuse_if_long(arguments.text("the prompt", text), limit)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def encode_chat(
        self,
        messages: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        limit: int | None = None,
        images: ChatImages | None = None,
    ) -> list[int]:
        """Messages and tools are in OpenAI's shape. What they and the template's arguments hold stays text.

        Images are refused without `images`. With it, each is one placeholder.
        """
        if not self.has_chat_template:
            raise InputError("messages needs a chat template, and this model has none; pass a prompt instead")
        chat = self._template.chat(
            messages,
            continue_final_message,
            template_arguments,
            add_generation_prompt=add_generation_prompt,
            tools=tools,
            reasoning_effort=reasoning_effort,
            images=images,
        )
        text = self._template.render(chat)
        self._refuse_if_long(text, limit)
        return self._template.encode(chat, text)

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from shardwise.text.chat import ChatTemplate  # Jinja is slow to import.

        added = self._tokenizer.added_tokens_decoder
        named = added.keys() & self._tokenizer.all_special_ids
        return ChatTemplate(self._tokenizer, named | {index for index, token in added.items() if token.special})

    @functools.cached_property
    def control_tokens(self) -> frozenset[int]:
        """The special tokens, and the other added tokens that the chat template writes as markup, such as <think>."""
        return self._special_ids | (self._template.control_tokens if self.has_chat_template else frozenset())

    @property
    def template_text(self) -> str:
        """The chat template and the strings in it."""
        return self._template.written if self.has_chat_template else ""

    @property
    def tool_sample(self) -> str:
        """What the chat template makes of a tool and a call to it. Empty if it ignores tools."""
        return (
            self._template.conventions.sample if self.template_text and self._template.conventions.shows_tools else ""
        )

    def compile_grammar(self, lark: str) -> "_core.Grammar":
        """No pattern in it matches a control token. The first call indexes the vocabulary."""
        with self._compiler_lock:
            if self._compiler is None:
                self._compiler = Compiler(self.token_bytes(), self.control_tokens)
        return self._compiler.compile(lark)

    def token_id(self, name: str) -> int:
        """Of an added token."""
        if name not in self._added:
            raise ConfigError(f"the model's tokenizer lacks {name}; use the one that belongs to this model")
        return self._added[name]

    def token_names(self, ids: Sequence[int]) -> list[str]:
        """As the vocabulary spells them."""
        return list(self._tokenizer.convert_ids_to_tokens(list(ids)))

    def _refuse_if_long(self, text: str, limit: int | None) -> None:
        """Counts a piece at a time, so that a refusal takes little memory, and time in proportion to the limit."""
        if limit is None or len(text) <= max(limit, _PIECE):
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self._tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False, verbose=False))
            count -= _CUT
            if count > limit:
                raise PromptTooLongError(len(text), limit)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def _added(self) -> dict[str, int]:
        return dict(self._tokenizer.get_added_vocab())

    def first_difference(self, other: "Tokenizer") -> tuple[int, str | None, str | None] | None:
        """The lowest id that the two spell differently, and both spellings. Added tokens are not compared."""
        ours, theirs = ({i: token for token, i in each._tokenizer.get_vocab().items()} for each in (self, other))
        ids = (ours.keys() | theirs.keys()) - {*self._added.values(), *other._added.values()}
        index = min((index for index in ids if ours.get(index) != theirs.get(index)), default=None)
        return None if index is None else (index, ours.get(index), theirs.get(index))

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The tokens that `decode` leaves out."""
        return {name: i for name, i in self._added.items() if self.decode([i]) != self.decode([i], special=True)}

    @functools.cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset(self.special_tokens.values())

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        if not self._tokenizer.is_fast:
            return hasattr(self._tokenizer, "byte_decoder")
        decoder = self._tokenizer.backend_tokenizer.decoder
        return decoder is not None and b'"ByteLevel"' in decoder.__getstate__()

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """A word to decode a token behind, which keeps a leading space from being dropped, and the word's length."""
        anchor = next(([index] for index in range(self._size) if self.decode([index]).isalnum()), [])
        return anchor, len(self.decode(anchor))

    def _spell(self, index: int, token: str | None) -> bytes:
        if token is None or token in self.special_tokens:
            return (token or "").encode()
        if self._is_byte_level and token not in self._added:
            return b"".join([_ALPHABET.get(letter) or letter.encode() for letter in token])
        if not self._is_byte_level and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        anchor, length = self._anchor
        return self.decode([*anchor, index], special=True)[length:].encode()

    def token_bytes(self) -> list[bytes]:
        """The bytes that each id adds to a text. A special token has those of its name."""
        tokens = self._tokenizer.convert_ids_to_tokens(list(range(self._size)))
        return [self._spell(index, token) for index, token in enumerate(tokens)]

    def text_bytes(self, token: int) -> bytes | None:
        """What a token adds to a text. None for a special token, and for an id that has no token."""
        if token not in self._spellings:
            name = (
                self._tokenizer.convert_ids_to_tokens(token) if self._tokenizer.is_fast or token < self._size else None
            )
            if name is None or token in self._special_ids:
                return None
            self._spellings[token] = self._spell(token, name)
        return self._spellings[token]

    def opening_bytes(self, token: int) -> bytes:
        """What a token adds to an empty text, where SentencePiece's word mark is no space."""
        text = self.decode([token])
        return (self.text_bytes(token) or b"") if "\N{REPLACEMENT CHARACTER}" in text else text.encode()

    @functools.cached_property
    def token_table(self) -> _core.TokenTable:
        """For the engine to find stop strings in."""
        return _core.TokenTable(self.token_bytes())


def require_tokenizer(tokenizer: Tokenizer | None, need: str, alternative: str) -> Tokenizer:
    if tokenizer is None:
        raise InputError(f"{need} needs a tokenizer, and the model's folder has none; use {alternative}")
    return tokenizer
