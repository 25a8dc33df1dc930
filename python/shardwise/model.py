"""A loaded model. The work happens in the engine; this file converts arguments and results."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shardwise import _core, devices
from shardwise._util import arguments
from shardwise.errors import ArgumentError, InputError
from shardwise.generation import Options, Settings, blaming_defaults
from shardwise.generation.padding import Padding
from shardwise.generation.prompts import PromptReader, Prompts
from shardwise.generation.streaming import Stream, completion
from shardwise.results import RankMemory
from shardwise.text import Tokenizer

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


def summarize(engine: _core.Engine) -> str:
    placement = engine.placement()
    ranks, devices = placement.ranks, "; ".join(dict.fromkeys(placement.descriptions))
    cache = "; fp8 KV cache" * (placement.cache_format == _core.CacheFormat.fp8)
    if ranks == 1:
        return f"1 rank on {devices}{cache}"
    where = "on" if len(placement.descriptions) == ranks else "as processes, this one on"
    stages = f" in {placement.stages} stages" * (placement.stages > 1)
    return f"{ranks} ranks{stages} {where} {devices}, joined by {placement.transport.name}{cache}"


class Model:
    """A model split across ranks, made by `shardwise.load`. Any number of threads may use it at once."""

    def __init__(
        self,
        engine: _core.Engine,
        spec: _core.ModelSpec,
        tokenizer: Tokenizer | None,
        defaults: Mapping[str, Any],
        companions: Mapping[str, bytes],
        summary_of_drafts: str = "",
    ) -> None:
        self._engine = engine
        self._spec = spec
        self._tokenizer = tokenizer
        self._reader = PromptReader(tokenizer, spec.context)
        self._defaults = defaults
        self._companions = dict(companions)
        quantized = devices.quantization_name(spec.quantization)
        self._summary = summarize(engine) + (f"; {quantized} weights" if quantized else "") + summary_of_drafts

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt] | Mapping[str, Any] | None = None,
        *,
        attention_mask: npt.ArrayLike | None = None,
        messages: Messages | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Continues a prompt (text or ids), each of a list of prompts, what a tokenizer returned, or a chat.

        Returns a `Completion` for each prompt; with `num_return_sequences` above 1, a list in place of each.
        Options have transformers' names and meanings. Their defaults come from the model's
        generation_config.json, and beyond that are greedy decoding up to an end token or the context limit.

        Args:
            attention_mask: Zeros mark the ids that are padding. By default the pad token does, at either end.
            messages: A chat. What it holds stays text, even where it spells a control token.
            continue_final_message: Whether to go on with the last message. By default, if it is the assistant's.
            chat_template_kwargs: Arguments for the chat template, such as {"enable_thinking": False}.
        """
        with blaming_defaults(self._defaults, options):
            settings = Settings(self._defaults, options, self._spec)
            prompts = self._read(
                options, prompt, attention_mask, messages, continue_final_message, chat_template_kwargs
            )
            tickets = self._submit(prompts, settings)
        try:
            outputs = [ticket.result() for ticket in tickets]
        finally:
            for ticket in tickets:
                ticket.cancel()

        count, text_stream = settings.sequences, self._reader.text_stream
        flat = [completion(out, text_stream(prompts, i // count), settings) for i, out in enumerate(outputs)]
        results = flat if count == 1 else [flat[first : first + count] for first in range(0, len(flat), count)]
        return results if prompts.batched else results[0]

    def stream(
        self,
        prompt: Prompt | Mapping[str, Any] | None = None,
        *,
        attention_mask: npt.ArrayLike | None = None,
        messages: Messages | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """Like `generate` for one completion, yielding tokens as they come. Closing the iterator cancels."""
        with blaming_defaults(self._defaults, options):
            settings = Settings(self._defaults, options, self._spec)
            prompts = self._read(
                options, prompt, attention_mask, messages, continue_final_message, chat_template_kwargs
            )
            if len(prompts.ids) > 1:
                raise InputError(f"stream follows one prompt, and got a list of {len(prompts.ids)}; use generate")
            if settings.sequences > 1:
                raise InputError(f"num_return_sequences={settings.sequences} cannot be streamed; use generate")
            (ticket,) = self._submit(prompts, settings)
        return Stream(self._engine, ticket, self._reader.text_stream(prompts, 0), settings)

    def logits(self, prompt: Prompt, *, positions: Sequence[int] | None = None) -> npt.NDArray[np.float32]:
        """The logits after each token of a prompt, as [tokens, vocabulary]. `positions` picks rows, as in NumPy."""
        ids = self._reader.ids(prompt)
        rows = list(range(len(ids))) if positions is None else arguments.integers("positions", positions)
        for row in rows:
            if ids and not -len(ids) <= row < len(ids):
                raise InputError(f"position {row} is outside a prompt of {len(ids)} tokens; use 0 to {len(ids) - 1}")
        rows = [row + len(ids) if row < 0 else row for row in rows]
        rising = sorted(set(rows)) or [0]

        request = _core.RequestSpec()
        request.prompt, request.scored_positions = ids, rising
        (ticket,) = self._engine.submit([request])
        try:
            logits: npt.NDArray[np.float32] = ticket.result().logits.reshape(len(rising), self._spec.vocabulary)
        finally:
            ticket.cancel()
        return logits if rows == rising else logits[np.searchsorted(rising, rows)]

    def memory(self) -> list[RankMemory]:
        """What each rank of this process holds now."""
        return [RankMemory(use.weights, use.kv_cache, use.workspace) for use in self._engine.memory()]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a pre-sharded folder, which loads at any `tp` and `pp`. Under a launcher every rank must call this.

        A model that the folder holds is replaced, at once and only if the new one is whole. Other files stay.
        """
        self._engine.save(arguments.folder("folder", folder), self._companions)

    def close(self) -> None:
        """Frees the model. Requests that are still running fail."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shardwise.Model: {self._summary}>"

    def _read(
        self, options: Mapping[str, Any], prompt: Any, mask: Any, messages: Any, continued: bool | None, variables: Any
    ) -> Prompts:
        if (prompt is None) == (messages is None):
            raise ArgumentError("give either a prompt or messages")
        if messages is None:
            if continued is not None or variables is not None:
                raise ArgumentError("continue_final_message and chat_template_kwargs apply to messages; omit them")
            return self._reader.prompts(prompt, mask, Padding.of(self._defaults, options, self._tokenizer))
        if mask is not None:
            raise ArgumentError("attention_mask applies to token ids, and not to messages; omit it")
        return self._reader.chat(messages, continued, variables)

    def _submit(self, prompts: Prompts, settings: Settings) -> list[_core.Ticket]:
        return self._engine.submit(settings.requests(prompts.ids, self._tokenizer, extra_end_tokens=prompts.end_tokens))
