"""What a caller may give as a prompt, as the ids that the engine reads."""

import array
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise._util import arguments
from shardwise.errors import ArgumentError, InputError
from shardwise.generation import columns
from shardwise.text import TextStream, Tokenizer, require_tokenizer
from shardwise.vision import ImagePrompt, Measured, Reading

CHAT_ARGUMENTS = ("continue_final_message", "chat_template_kwargs")


@dataclass(slots=True)
class Prompt:
    ids: "array.array[int]"  # 4 bytes a token, where a list takes up to 40.
    may_be_padded: bool = False  # It was given as ids, without a mask.
    is_chat: bool = False
    opens_turn: bool = False  # Whether the new tokens begin a text of their own.
    images: Sequence[Measured] = ()


@dataclass(frozen=True)
class Given:
    """A call's prompts, before they are read."""

    entries: Iterable[Any]
    masks: Any
    batched: bool  # Whether the caller gave a column of prompts, and so expects a list.
    are_chats: bool
    chat_arguments: Mapping[str, Any]

    @classmethod
    def of(cls, prompt: Any, mask: Any, messages: Any, continued: Any, variables: Any) -> "Given":
        if (prompt is None) == (messages is None):
            raise ArgumentError("give either a prompt or messages")
        if isinstance(prompt, Mapping):
            prompt, mask = _unpacked(prompt, mask)
        are_chats = messages is not None
        value, batched = messages if are_chats else prompt, False
        if columns.is_column(value):
            # An empty list or array is one empty prompt. An empty generator, Series or dataset holds no prompts.
            is_sequence = isinstance(value, list | tuple | range) or hasattr(value, "__dlpack__")
            first, value = columns.peek(value)
            batched = not _is_part_of_prompt(first[0]) if first else not is_sequence
        entries, masks = (value, mask) if batched else ([value], [mask])
        return cls(entries, masks, batched, are_chats, dict(zip(CHAT_ARGUMENTS, (continued, variables), strict=True)))


class PromptReader:
    def __init__(self, tokenizer: Tokenizer | None, context: int, reading: Reading | None = None) -> None:
        self._reading = reading
        self._tokenizer = tokenizer
        self._context = context

    def ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return require_tokenizer(self._tokenizer, "a text prompt", "token ids").encode(prompt, limit=self._context)
        return arguments.integers("prompt", prompt)

    def read(self, entry: Any, mask: Any, chat_arguments: Mapping[str, Any], *, is_chat: bool) -> Prompt:
        """Text, ids, what a tokenizer returned, or a chat."""
        if isinstance(entry, Mapping) and not is_chat:
            entry, mask = _unpacked(entry, mask)
        entry = columns.listed(entry)
        if is_chat or (isinstance(entry, list | tuple) and entry and isinstance(entry[0], Mapping)):
            if mask is not None:
                raise ArgumentError("attention_mask applies to token ids, and not to messages; omit it")
            return self._chat(entry, *(chat_arguments[name] for name in CHAT_ARGUMENTS))
        if not isinstance(entry, str | list | tuple | range):
            raise arguments.wrong_type("prompt", entry, "text, token ids or a chat, or one column of those")
        if mask is None and not isinstance(entry, str):  # Whether it fits is known once its padding is gone.
            return Prompt(array.array("i", self.ids(entry)), may_be_padded=True)
        return Prompt(array.array("i", self.fitting(self.ids(entry) if mask is None else _attended(entry, mask))))

    def _chat(self, messages: Any, continue_final_message: bool | None, template_arguments: Any) -> Prompt:
        tokenizer = require_tokenizer(self._tokenizer, "messages", "token ids")
        if isinstance(messages, list | tuple):
            messages = [_with_lists(message) for message in messages]
        if continue_final_message is None:  # As in transformers' pipeline.
            final = messages[-1] if isinstance(messages, list) and messages else None
            continue_final_message = isinstance(final, Mapping) and final.get("role") == "assistant"
        options = {"continue_final_message": continue_final_message, "template_arguments": template_arguments}
        if self._reading:
            read = self._reading.chat(tokenizer, messages, limit=self._context, **options)
        else:
            read = ImagePrompt(tokenizer.encode_chat(messages, limit=self._context, **options))
        ids = array.array("i", self.fitting(read.ids))
        return Prompt(ids, is_chat=True, opens_turn=not continue_final_message, images=read.images)

    def fitting(self, ids: Sequence[int]) -> Sequence[int]:
        """Before later prompts are read, and before this one is copied for each of its completions."""
        if len(ids) > self._context:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {self._context}; shorten it"
            )
        return ids

    def text_stream(self, prompt: Prompt) -> TextStream | None:
        if self._tokenizer is None:
            return None
        return TextStream(self._tokenizer, () if prompt.opens_turn else prompt.ids)


def _is_part_of_prompt(entry: Any) -> bool:
    """An id or a message. NaN is neither: it is how pandas marks a missing text."""
    entry = arguments.plain(entry)
    if isinstance(entry, Mapping):
        return "role" in entry or "content" in entry
    return isinstance(entry, numbers.Real) and entry == entry


def _with_lists(message: Any) -> Any:
    """pandas reads a Parquet file's lists, such as a message's parts, as arrays."""
    return {name: arguments.plain(value) for name, value in message.items()} if isinstance(message, dict) else message


def _unpacked(encoding: Mapping[str, Any], mask: Any) -> tuple[Any, Any]:
    """The ids and the mask of what a transformers tokenizer returns."""
    if "input_ids" not in encoding or encoding.keys() - {"input_ids", "attention_mask"}:
        raise ArgumentError(
            f"the prompt has the keys {list(encoding)}; give input_ids and at most an attention_mask, "
            "or one column of a dataset, or pass a chat as messages"
        )
    return encoding["input_ids"], encoding.get("attention_mask") if mask is None else mask


def _attended(prompt: Any, mask: Any) -> list[int]:
    if isinstance(prompt, str):
        raise ArgumentError("attention_mask applies to token ids, and the prompt is text; omit it")
    ids, mask = arguments.integers("prompt", prompt), columns.listed(mask)
    if not isinstance(mask, list | tuple) or not all(entry in (0, 1) for entry in mask):
        raise arguments.wrong_type("attention_mask", mask, "ones and zeros in the shape of the ids")
    if len(mask) != len(ids):
        raise InputError(f"attention_mask has {len(mask)} entries for a prompt of {len(ids)} ids; give one for each")
    if ids and not any(mask):
        raise InputError("attention_mask hides all of a prompt; mark at least one token with 1")
    return [token for token, attended in zip(ids, mask, strict=True) if attended]
