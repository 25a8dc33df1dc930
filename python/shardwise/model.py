"""A loaded model. The work happens in the engine; this file converts arguments and results."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shardwise import _core, arguments, devices
from shardwise.errors import ArgumentError, InputError
from shardwise.generation import Options, Settings, blaming_defaults
from shardwise.results import RankMemory
from shardwise.streaming import Stream, completion
from shardwise.text import TextStream, Tokenizer, require_tokenizer

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


def summarize(engine: _core.Engine) -> str:
    placement = engine.placement()
    ranks, devices = placement.ranks, "; ".join(dict.fromkeys(placement.descriptions))
    if ranks == 1:
        return f"1 rank on {devices}"
    where = "on" if len(placement.descriptions) == ranks else "as processes, this one on"
    return f"{ranks} ranks {where} {devices}, joined by {placement.transport}"


class Model:
    """A model split across ranks, made by `shardwise.load`. Any number of threads may use it at once."""

    def __init__(
        self,
        engine: _core.Engine,
        spec: _core.ModelSpec,
        tokenizer: Tokenizer | None,
        defaults: Mapping[str, Any],
        companions: Mapping[str, bytes],
    ) -> None:
        self._engine = engine
        self._spec = spec
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._companions = dict(companions)
        quantized = devices.quantization_name(spec.quantization)
        self._summary = summarize(engine) + (f"; {quantized} weights" if quantized else "")

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        *,
        messages: Messages | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Continues a prompt (text or ids), each of a list of prompts, or a chat.

        Returns a `Completion` for each prompt; with `num_return_sequences` above 1, a list in place of each.
        Options have transformers' names and meanings. Their defaults come from the model's
        generation_config.json, and beyond that are greedy decoding up to an end token or the context limit.
        """
        prompts, batched = self._prompts(prompt, messages)
        with blaming_defaults(self._defaults, options):
            settings = Settings(self._defaults, options, self._spec)
            tickets = self._engine.submit(settings.requests(prompts, self._tokenizer))
        try:
            outputs = [ticket.result() for ticket in tickets]
        finally:
            for ticket in tickets:
                ticket.cancel()

        count = settings.sequences
        flat = [completion(out, self._text_stream(prompts[i // count]), settings) for i, out in enumerate(outputs)]
        results = flat if count == 1 else [flat[first : first + count] for first in range(0, len(flat), count)]
        return results if batched else results[0]

    def stream(
        self, prompt: Prompt | None = None, *, messages: Messages | None = None, **options: Unpack[Options]
    ) -> Stream:
        """Like `generate` for one completion, yielding tokens as they come. Closing the iterator cancels."""
        prompts, batched = self._prompts(prompt, messages)
        if batched:
            raise InputError(f"stream follows one prompt, and got a list of {len(prompts)}; use generate")
        with blaming_defaults(self._defaults, options):
            settings = Settings(self._defaults, options, self._spec)
            if settings.sequences > 1:
                raise InputError(f"num_return_sequences={settings.sequences} cannot be streamed; use generate")
            (ticket,) = self._engine.submit(settings.requests(prompts, self._tokenizer))
        return Stream(self._engine, ticket, self._text_stream(prompts[0]), settings)

    def logits(self, prompt: Prompt, *, positions: Sequence[int] | None = None) -> npt.NDArray[np.float32]:
        """The logits after each token of a prompt, as [tokens, vocabulary]. `positions` picks rows, as in NumPy."""
        ids = self._ids(prompt)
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
        """Writes a pre-sharded folder, which loads at any rank count. Under a launcher every rank must call this.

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

    def _ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return require_tokenizer(self._tokenizer, "a text prompt", "token ids").encode(prompt)
        return arguments.integers("prompt", prompt)

    def _prompts(self, prompt: Any, messages: Messages | None) -> tuple[list[list[int]], bool]:
        """The prompts as ids, and whether the caller gave a list of them."""
        if (prompt is None) == (messages is None):
            raise ArgumentError("give either a prompt or messages")
        if messages is not None:
            return [require_tokenizer(self._tokenizer, "messages", "token ids").encode_chat(messages)], False
        prompt = arguments.plain(prompt)
        is_list = isinstance(prompt, list | tuple) and len(prompt) > 0
        if is_list and isinstance(arguments.plain(prompt[0]), str | list | tuple | range):
            return [self._ids(entry) for entry in prompt], True
        return [self._ids(prompt)], False

    def _text_stream(self, prompt: list[int]) -> TextStream | None:
        return TextStream(self._tokenizer, prompt) if self._tokenizer else None
