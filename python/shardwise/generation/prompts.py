"""What a caller may give as a prompt, as the ids that the engine reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwise._util import arguments
from shardwise.errors import ArgumentError, InputError
from shardwise.generation.padding import Padding
from shardwise.text import TextStream, Tokenizer, require_tokenizer


@dataclass(frozen=True)
class Prompts:
    ids: list[list[int]]
    batched: bool = False  # Whether the caller gave a list of prompts.
    end_tokens: Sequence[int] = ()  # Besides the model's.
    opens_turn: bool = False  # Whether the new tokens begin a text of their own.


class PromptReader:
    def __init__(self, tokenizer: Tokenizer | None, context: int) -> None:
        self._tokenizer = tokenizer
        self._context = context

    def ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return require_tokenizer(self._tokenizer, "a text prompt", "token ids").encode(prompt, limit=self._context)
        return arguments.integers("prompt", prompt)

    def chat(self, messages: Any, continue_final_message: bool | None, template_arguments: Any) -> Prompts:
        tokenizer = require_tokenizer(self._tokenizer, "messages", "token ids")
        if continue_final_message is None:  # As in transformers' pipeline.
            final = messages[-1] if isinstance(messages, list | tuple) and messages else None
            continue_final_message = isinstance(final, Mapping) and final.get("role") == "assistant"
        ids = tokenizer.encode_chat(
            messages,
            continue_final_message=continue_final_message,
            template_arguments=template_arguments,
            limit=self._context,
        )
        return Prompts(
            [self._fitting(ids)], end_tokens=tokenizer.chat_end_tokens, opens_turn=not continue_final_message
        )

    def prompts(self, prompt: Any, mask: Any, padding: Padding) -> Prompts:
        """One prompt or a list. Ids lose their padding, which `mask` marks, or else `padding` finds."""
        if isinstance(prompt, Mapping):
            prompt, mask = _unpacked(prompt, mask)
        prompt = arguments.plain(prompt)
        is_list = isinstance(prompt, list | tuple) and len(prompt) > 0
        batched = is_list and isinstance(arguments.plain(prompt[0]), str | list | tuple | range)
        entries = prompt if batched else [prompt]
        if mask is None:
            return Prompts(self._unmasked(entries, padding), batched)
        rows = arguments.plain(mask) if batched else [mask]
        if not isinstance(rows, list | tuple):
            raise arguments.wrong_type("attention_mask", mask, "ones and zeros in the shape of the ids")
        if len(rows) != len(entries):
            raise InputError(f"attention_mask has {len(rows)} rows for {len(entries)} prompts; give one for each")
        return Prompts([self._fitting(_attended(*pair)) for pair in zip(entries, rows, strict=True)], batched)

    def _fitting(self, ids: list[int]) -> list[int]:
        """Before later prompts are read, and before this one is copied for each of its completions."""
        if len(ids) > self._context:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {self._context}; shorten it"
            )
        return ids

    def _unmasked(self, entries: Sequence[Any], padding: Padding) -> list[list[int]]:
        given = iter(padding.removed([self.ids(entry) for entry in entries if not isinstance(entry, str)]))
        return [self._fitting(self.ids(entry) if isinstance(entry, str) else next(given)) for entry in entries]

    def text_stream(self, prompts: Prompts, index: int) -> TextStream | None:
        if self._tokenizer is None:
            return None
        return TextStream(self._tokenizer, () if prompts.opens_turn else prompts.ids[index])


def _unpacked(encoding: Mapping[str, Any], mask: Any) -> tuple[Any, Any]:
    """The ids and the mask of what a transformers tokenizer returns."""
    if "input_ids" not in encoding or encoding.keys() - {"input_ids", "attention_mask"}:
        raise ArgumentError(
            f"the prompt has the keys {list(encoding)}; give input_ids and at most an attention_mask, "
            "or pass a chat as messages"
        )
    return encoding["input_ids"], encoding.get("attention_mask") if mask is None else mask


def _attended(prompt: Any, mask: Any) -> list[int]:
    if isinstance(prompt, str):
        raise ArgumentError("attention_mask applies to token ids, and the prompt is text; omit it")
    ids, mask = arguments.integers("prompt", prompt), arguments.plain(mask)
    if not isinstance(mask, list | tuple) or not all(entry in (0, 1) for entry in mask):
        raise arguments.wrong_type("attention_mask", mask, "ones and zeros in the shape of the ids")
    if len(mask) != len(ids):
        raise InputError(f"attention_mask has {len(mask)} entries for a prompt of {len(ids)} ids; give one for each")
    if ids and not any(mask):
        raise InputError("attention_mask hides all of a prompt; mark at least one token with 1")
    return [token for token, attended in zip(ids, mask, strict=True) if attended]
