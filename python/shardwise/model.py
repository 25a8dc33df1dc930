"""A loaded model. The work happens in the engine; this file converts arguments and results."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import numpy.typing as npt

from shardwise import _core, devices
from shardwise._util import arguments
from shardwise.errors import InputError, UnsupportedError
from shardwise.generation import Options
from shardwise.generation.adapters import adapter_number
from shardwise.generation.batch import Decoder
from shardwise.generation.generating import Generation
from shardwise.generation.prompts import Given
from shardwise.generation.scoring import ScoreOptions, Scoring
from shardwise.generation.streaming import Stream
from shardwise.results import Completion, RankMemory
from shardwise.text import Tokenizer
from shardwise.vision import Reading, Vision

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from shardwise.embedding import Embedder, Reranker
    from shardwise.training import Updater

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Prompts = Prompt | Messages | Iterable[Prompt | Messages] | Mapping[str, Any]
TaskName = Literal["generate", "embed", "rerank"]

_MODELS_OF_TASK = {
    "generate": "a language model",
    "embed": "an encoder, or a folder with sentence-transformers' modules.json",
    "rerank": "a cross-encoder",
}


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
        task: Embedder | Reranker | None = None,
        updater: Updater | None = None,
        vision: Vision | None = None,
    ) -> None:
        self._engine = engine
        self._spec = spec
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._task = task
        self._updater = updater
        self._vision = vision or Vision()
        self._companions = dict(companions)
        quantized = devices.quantization_name(spec.quantization)
        self._summary = summarize(engine) + (f"; {quantized} weights" if quantized else "") + summary_of_drafts
        if count := len(spec.adapter_names):
            self._summary += f"; {count} adapter{'s' * (count > 1)}"

    @property
    def task(self) -> TaskName:
        """The method that this model is for. Its files decide that."""
        return self._task.name if self._task else "generate"

    def generate(
        self,
        prompt: Prompts | None = None,
        *,
        attention_mask: npt.ArrayLike | None = None,
        messages: Messages | Iterable[Messages] | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        prompt_options: Iterable[Mapping[str, Any] | None] | None = None,
        progress: bool = True,
        **options: Unpack[Options],
    ) -> Any:
        """Continues a prompt (text, ids or a chat), each of any iterable of prompts, or what a tokenizer returned.

        Returns a `Completion` for each prompt; with `num_return_sequences` above 1, a list in place of each.
        Options have transformers' names and meanings. Their defaults come from the model's
        generation_config.json, and beyond that are greedy decoding up to an end token or the context limit.
        All prompts are checked before the first runs, and an error names its prompt's index.

        Args:
            attention_mask: Zeros mark the ids that are padding. By default the pad token does, at either end.
            messages: A chat, or an iterable of chats. What they hold stays text, even where it spells a control token.
                A part such as {"type": "image", "image": "photo.jpg"} holds a PIL image, a path or a file's bytes.
            continue_final_message: Whether to go on with the last message. By default, if it is the assistant's.
            chat_template_kwargs: Arguments for the chat template, such as {"enable_thinking": False}.
            prompt_options: A dict for each prompt, of options and chat arguments that replace the keywords for it.
            progress: Whether a batch that takes a while shows a bar, on a terminal or in a notebook.
        """
        given = Given.of(prompt, attention_mask, messages, continue_final_message, chat_template_kwargs)
        with Reading(self._vision) as reading:
            return Generation(self._decoder(reading), given, options, prompt_options, progress=progress).results()

    def stream(
        self,
        prompt: Prompt | Messages | Mapping[str, Any] | None = None,
        *,
        attention_mask: npt.ArrayLike | None = None,
        messages: Messages | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """Like `generate` for one completion, yielding tokens as they come. Closing the iterator cancels."""
        given = Given.of(prompt, attention_mask, messages, continue_final_message, chat_template_kwargs)
        with Reading(self._vision) as reading:
            return Generation(self._decoder(reading), given, options, None, progress=False).stream()

    def score(
        self,
        prompt: Prompts,
        completions: Prompt | Completion | Iterable[Any],
        *,
        attention_mask: npt.ArrayLike | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
        **options: Unpack[ScoreOptions],
    ) -> Any:
        """The log-probability of each token of each prompt's completion. Prompts are read as `generate` reads them.

        A completion is text, ids or a `Completion`, and gets a `Score`. A list in place of one gets a list. So what
        `generate` returned may be passed as it is, and under `reproducible` its logprobs come back bit for bit.
        """
        given = Given.of(prompt, attention_mask, None, continue_final_message, chat_template_kwargs)
        return Scoring(self._decoder(), given, completions, options, progress=progress).results()

    def logits(
        self, prompt: Prompt, *, positions: Sequence[int] | None = None, adapter: str | None = None
    ) -> npt.NDArray[np.float32]:
        """The logits after each token of a prompt, as [tokens, vocabulary]. `positions` picks rows, as in NumPy."""
        ids = self._decoder().reader.ids(prompt)
        rows = list(range(len(ids))) if positions is None else arguments.integers("positions", positions)
        for row in rows:
            if ids and not -len(ids) <= row < len(ids):
                raise InputError(f"position {row} is outside a prompt of {len(ids)} tokens; use 0 to {len(ids) - 1}")
        rows = [row + len(ids) if row < 0 else row for row in rows]
        rising = sorted(set(rows)) or [0]

        request = _core.RequestSpec()
        request.prompt, request.scored_positions, request.adapter = ids, rising, adapter_number(self._spec, adapter)
        (ticket,) = self._engine.submit([request])
        try:
            logits: npt.NDArray[np.float32] = ticket.result().logits.reshape(len(rising), self._spec.vocabulary)
        finally:
            ticket.cancel()
        return logits if rows == rising else logits[np.searchsorted(rising, rows)]

    def embed(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        truncation: bool | None = None,
    ) -> npt.NDArray[np.float32]:
        """A vector for a text (or token ids), or a row for each of many, as sentence-transformers' `encode` gives.

        Args:
            prompt: Goes before each text. By default the model's default prompt, if it has one.
            prompt_name: Picks one of the model's prompts, such as "query".
            normalize_embeddings: Scales the results to length 1, after `truncate_dim`.
            truncate_dim: Keeps only this many leading dimensions. By default the model's setting.
            truncation: True cuts a text that passes the model's limit, and False refuses it. By default it is cut,
                with a warning.
        """
        self._require("embed")
        return cast("Embedder", self._task).embed(
            self._engine,
            texts,
            prompt=prompt,
            prompt_name=prompt_name,
            normalize_embeddings=normalize_embeddings,
            truncate_dim=truncate_dim,
            truncation=truncation,
        )

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_k: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncation: bool | None = None,
    ) -> list[dict[str, Any]]:
        """{"corpus_id": index, "score": score} for the `top_k` best documents, as sentence-transformers' `rank` gives.

        The other options are those of `embed`. The prompt goes before the query.
        """
        self._require("rerank")
        return cast("Reranker", self._task).rerank(
            self._engine, query, documents, top_k=top_k, prompt=prompt, prompt_name=prompt_name, truncation=truncation
        )

    def update_weights(self, source: Any) -> None:
        """Replaces weights in place, so that the model gives the bits of a fresh load of them. It wakes the model.

        Requests that were submitted earlier finish on the old weights, and later ones wait for the new. The prefix
        cache is cleared. An update that is refused changes nothing. Under a launcher every rank must call this, with
        the same whole tensors.

        Args:
            source: A transformers model, or all or some of its tensors as a mapping or as (name, tensor) pairs. They
                are PyTorch tensors or NumPy arrays of any floating-point type, on the CPU or a GPU.
        """
        self._vision.update(source, functools.partial(self._require_updater().update, self._engine))

    def sleep(self, *, keep_weights: bool = True) -> None:
        """Lets running requests finish, and frees the device. New requests fail until `wake` or `update_weights`.

        Args:
            keep_weights: Whether the weights wait in host memory. If not, `update_weights` must bring all of them.
        """
        if not arguments.flag("keep_weights", keep_weights):
            self._require_updater().require_updatable()
        self._vision.sleep(functools.partial(self._engine.sleep, bool(keep_weights)))

    def wake(self) -> None:
        """Ends `sleep`. If the device has no room, it raises `OutOfMemoryError` and the model sleeps on."""
        self._vision.wake(self._engine.wake)

    def memory(self) -> list[RankMemory]:
        """What each rank of this process holds now."""
        return [RankMemory._of(use) for use in self._engine.memory()]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a pre-sharded folder, which loads at any `tp` and `pp`. Under a launcher every rank must call this.

        A model that the folder holds is replaced, at once and only if the new one is whole. Other files stay.
        A folder holds no adapters, so a model that was loaded with `lora` is refused.
        """
        self._engine.save(arguments.folder("folder", folder), self._companions | self._vision.companions())

    def close(self) -> None:
        """Frees the model. Requests that are still running fail."""
        self._engine.close()
        self._vision.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shardwise.Model: {self._summary}>"

    def _require_updater(self) -> Updater:
        if self._updater is None:
            raise UnsupportedError("this model's tensors have no names, so it cannot be updated; use shardwise.load")
        return self._updater

    def _require(self, task: TaskName) -> None:
        if task != self.task:
            raise UnsupportedError(f"this model is made to {self.task}; to {task}, load {_MODELS_OF_TASK[task]}")

    def _decoder(self, reading: Reading | None = None) -> Decoder:
        self._require("generate")
        return Decoder(self._engine, self._spec, self._tokenizer, self._defaults, reading)
