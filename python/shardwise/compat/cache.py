"""The KV cache as transformers sees it. The keys and values themselves stay in the engine."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardwise import _core
from shardwise.errors import InputError, UnsupportedError

# What this release of transformers calls the cache, in arguments and in outputs.
CACHE = "cache" if "cache" in {f.name for f in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"


@functools.cache
def _cropping_to_zero_empties() -> bool:
    """Later releases of transformers count only the tokens to drop, and take 0 for none."""
    cache, token = transformers.DynamicCache(), torch.zeros(1, 1, 1, 1, device="cpu")
    cache.update(token, token, 0)
    cache.crop(0)
    return bool(cache.get_seq_length() == 0)


class EngineCache(transformers.DynamicCache):  # type: ignore[misc]
    """Each row names a finished pass whose pages the engine keeps, until no row of any cache names it.

    Those pages never change, so beams and copies share them, and reordering moves no data.
    """

    is_compileable = False

    def __init__(self, engine: _core.Engine, *, is_private: bool = False) -> None:
        super().__init__()
        self._start(engine, is_private)

    def _start(self, engine: _core.Engine, is_private: bool) -> None:
        self.engine = engine
        self.is_private = is_private  # generate made it, and its caller will not see it.
        self.layers: list[Any] = []
        self.reset()

    @classmethod
    def adopt(cls, given: Any, engine: _core.Engine) -> EngineCache:
        """A caller's empty DynamicCache becomes ours in place, since the caller expects it to fill."""
        if type(given) is transformers.DynamicCache and given.get_seq_length() == 0:
            given.__class__ = cls
            given._start(engine, False)
        if not isinstance(given, cls) or given.engine is not engine:
            raise InputError(
                f"this {type(given).__name__} was not made by this model, which keeps keys and values in its engine; "
                "pass the cache that it returned, an empty DynamicCache, or none"
            )
        return given

    def extend(self, tickets: Sequence[_core.Ticket | None], mask: npt.NDArray[np.bool_]) -> None:
        self.tickets, self.mask = list(tickets), mask

    def reset(self) -> None:
        self.extend([], np.zeros((0, 0), bool))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """With padding, as transformers counts."""
        return int(self.mask.shape[1])

    def batch_select_indices(self, indices: Any) -> None:
        if self.tickets:
            rows = np.arange(len(self.tickets))[np.asarray(indices.tolist() if hasattr(indices, "tolist") else indices)]
            self.extend([self.tickets[row] for row in rows], self.mask[rows])

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(np.arange(len(self.tickets)).repeat(repeats))

    def crop(self, max_length: int) -> None:
        """Keeps that many tokens, or drops them if negative."""
        if max_length != 0 or _cropping_to_zero_empties():
            self.mask = self.mask[:, : int(max_length)]

    def __deepcopy__(self, memo: Any) -> EngineCache:
        return copy.copy(self)

    def __len__(self) -> int:
        return 1 if self.tickets else 0

    def __repr__(self) -> str:
        return f"<shardwise cache: {len(self.tickets)} rows of {self.get_seq_length()} tokens>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "the keys and values of this cache lie in the engine, split across ranks, and cannot be read or written; "
            "pass the cache on as it is"
        )

    update = to_legacy_cache = __getitem__ = __iter__ = _refuse
