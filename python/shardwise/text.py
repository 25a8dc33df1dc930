"""Text to ids and back, through the model's own tokenizer."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwise import _core, arguments
from shardwise.errors import CheckpointError, InputError
from shardwise.extras import from_transformers

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What decoding makes of half a character.


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    codes = {byte: byte for byte in printable} | {0x100 + index: byte for index, byte in enumerate(others)}
    return {chr(code): bytes([byte]) for code, byte in codes.items()}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


class PromptTooLongError(InputError):
    """A text was refused before all of it was turned into tokens."""

    def __init__(self, characters: int, limit: int) -> None:
        super().__init__(f"the prompt's {characters} characters make more than the context of {limit} tokens; shorten it")
        self.characters = characters


class Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer | None":
        if not has_tokenizer(folder):
            return None
        tokenizers = from_transformers("AutoTokenizer")
        try:
            return cls(tokenizers.from_pretrained(folder, trust_remote_code=False))
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise CheckpointError(
                f"cannot load the tokenizer in {folder}: {error}; restore its files, or remove them to work with ids"
            ) from error

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        """A prompt is the caller's own markup, so it may spell special tokens."""
        self._refuse_if_long(arguments.text("the prompt", text), limit)
        return list(self._tokenizer.encode(text, verbose=False))

    def encode_chat(
        self,
        messages: Any,
        *,
        continue_final_message: bool = False,
        template_arguments: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        text = self.render_chat(messages, continue_final_message, template_arguments)
        self._refuse_if_long(text, limit)
        return self.encode_rendered(text)

    def _refuse_if_long(self, text: str, limit: int | None) -> None:
        """Gives up on a long text once a part of it passes the limit, so a refusal costs little however long it is."""
        if limit is None:
            return
        slack = 256  # A cut changes only the tokens next to it.
        length = 5 * (limit + slack)
        while 2 * length < len(text):
            if len(self.encode_rendered(text[:length])) > limit + slack:
                raise PromptTooLongError(len(text), limit)
            length *= 2

    @property
    def chat_end_tokens(self) -> list[int]:
        """What closes a turn, whichever end token the model's config names."""
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    def opening_bytes(self, token: int) -> bytes:
        """Like `token_bytes` for the first token of a reply, where SentencePiece's word mark is no space."""
        text = self.decode([token], special=True)
        spelled = self._token_bytes[token] if token < len(self._token_bytes) else b""
        return spelled[1:] if spelled.startswith(b" ") and spelled[1:].decode(errors="replace") == text else spelled

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        return self.token_bytes()

    def render_chat(self, messages: Any, continued: bool = False, variables: Mapping[str, Any] | None = None) -> str:
        """transformers runs the template in Jinja's immutable sandbox."""
        if not isinstance(messages, list | tuple) or not all(isinstance(entry, Mapping) for entry in messages):
            raise arguments.wrong_type("messages", messages, 'a list such as [{"role": "user", "content": "Hi"}]')
        if not self.has_chat_template:
            raise InputError("messages needs a chat template, and this model has none; pass a prompt instead")
        if not messages or not all("role" in entry and "content" in entry for entry in messages):
            raise InputError('messages must hold at least one message, each with a "role" and a "content"')
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                add_generation_prompt=not continued,
                continue_final_message=continued,
                tokenize=False,
                **(variables or {}),
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(f"the model's chat template rejects these messages: {error}") from error
        return arguments.text("messages", text)

    def encode_rendered(self, text: str) -> list[int]:
        """A chat template has written the special tokens already."""
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The tokens that `decode` leaves out."""
        added = self._tokenizer.get_added_vocab().items()
        return {name: index for name, index in added if self.decode([index]) != self.decode([index], special=True)}

    def token_bytes(self) -> list[bytes]:
        """The bytes that each id adds to a text. A special token has those of its name."""
        tokens = self._tokenizer.convert_ids_to_tokens(list(range(len(self._tokenizer))))
        added = self._tokenizer.get_added_vocab()
        decoder = self._tokenizer.backend_tokenizer.decoder if self._tokenizer.is_fast else None
        byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        alphabet = _byte_alphabet()
        anchor = self._tokenizer.encode("a", add_special_tokens=False)  # Keeps a leading space from being dropped.
        skipped = len(self.decode(anchor, special=True))

        def spell(index: int, token: str | None) -> bytes:
            if token is None or token in self.special_tokens:
                return (token or "").encode()
            if byte_level and token not in added:
                return b"".join([alphabet.get(letter) or letter.encode() for letter in token])
            if not byte_level and re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            return self.decode([*anchor, index], special=True)[skipped:].encode()

        return [spell(index, token) for index, token in enumerate(tokens)]

    @functools.cached_property
    def token_table(self) -> _core.TokenTable:
        """For the engine to find stop strings in."""
        return _core.TokenTable(self.token_bytes())


def require_tokenizer(tokenizer: Tokenizer | None, need: str, alternative: str) -> Tokenizer:
    if tokenizer is None:
        raise InputError(f"{need} needs a tokenizer, and the model's folder has none; use {alternative}")
    return tokenizer


class TextStream:
    """Turns new tokens into the text that they add to a prompt, never splitting a character.

    Tokens are decoded behind a few earlier ones, because how a token reads can depend on what it follows.
    """

    _CONTEXT = range(4, 12)

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        for length in self._CONTEXT:  # Start on a whole character.
            self._context = list(prompt[-length:])
            self._context_text = self._decode(self._context)
            if not self._context_text.startswith(_UNFINISHED):
                break
        self._held: list[int] = []

    def push(self, tokens: Sequence[int], *, last: bool) -> str:
        self._held += tokens
        text = self._decode(self._context + self._held)
        if text.endswith(_UNFINISHED) and not last:
            return ""
        added = text[len(os.path.commonprefix([text, self._context_text])) :]  # noqa: RUF071 - text, not paths
        if not last:
            self._context = self._held if added else self._context + self._held
            self._context_text = self._decode(self._context)
            self._held = []
        return added
