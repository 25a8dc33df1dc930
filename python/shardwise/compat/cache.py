"""The KV cache as transformers sees it. The keys and values themselves stay in the engine."""

from __future__ import annotations

import copy
import dataclasses
import functools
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


@dataclasses.dataclass(frozen=True)
class History:
    """One row of a cache. Its real tokens lie on branches, each of which the engine holds as one sequence."""

    parents: npt.NDArray[np.int64]  # For each column, the last one before it that it attends to, or -1.
    branches: npt.NDArray[np.int64]  # Indices into `tickets`, or -1 for padding.
    tickets: list[_core.Ticket | None]  # The last pass on each branch.

    @classmethod
    def empty(cls) -> History:
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64), [])

    def __len__(self) -> int:
        return len(self.parents)

    def cropped(self, length: int) -> History:
        branches = self.branches[:length]
        return History(self.parents[:length], branches, self.tickets[: branches.max(initial=-1) + 1])

    def unbroken_length(self) -> int | None:
        """The number of real tokens, if the row is empty, or is one sequence that is padded only on the left."""
        length = len(self) - int(np.count_nonzero(self.branches))
        is_unbroken = len(self.tickets) == 1 and length == len(self) - self.branches.argmax()
        return length if is_unbroken or len(self) == 0 else None

    def continued(self, places: npt.NDArray[np.int64]) -> History:
        """A copy of an unbroken row, with real tokens 0, 1, ... after its end."""
        branches = np.concatenate([self.branches, np.zeros(len(places), np.int64)])
        return History(np.concatenate([self.parents, places + (len(self) - 1)]), branches, self.tickets[:] or [None])

    def extended(self, parents: npt.NDArray[np.int64]) -> History:
        """A copy with more columns, which are padding until they are placed."""
        branches = np.concatenate([self.branches, np.full(len(parents), -1)])
        return History(np.concatenate([self.parents, parents]), branches, self.tickets.copy())

    def place(self, columns: npt.NDArray[np.int64]) -> int:
        """Puts a chain of tokens on its parent's branch if that ends there, or else on a new one. Returns which."""
        parent = self.parents[columns[0]]
        branch = int(self.branches[parent])
        if parent < 0 or branch in self.branches[parent + 1 :]:
            branch = len(self.tickets)
            self.tickets.append(None)
        self.branches[columns] = branch
        return branch

    def path_to(self, column: int) -> npt.NDArray[np.int64]:
        """The columns of a real token's ancestors, and its own."""
        path = np.zeros(0, np.int64)
        while column >= 0:
            path = np.concatenate([np.flatnonzero(self.branches[: column + 1] == self.branches[column]), path])
            column = self.parents[path[0]]
        return path


class EngineCache(transformers.DynamicCache):  # type: ignore[misc]
    """Each row names finished passes whose pages the engine keeps, until no row of any cache names them.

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

    def reset(self) -> None:
        self.rows: list[History] = []
        self.is_recurrent = False  # Whether the rows have state that cannot be rewound.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """With padding, as transformers counts."""
        return len(self.rows[0]) if self.rows else 0

    def batch_select_indices(self, indices: Any) -> None:
        if self.rows:
            picks = np.asarray(indices.tolist() if hasattr(indices, "tolist") else indices)
            self.rows = [self.rows[row] for row in np.arange(len(self.rows))[picks]]

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(np.arange(len(self.rows)).repeat(repeats))

    def crop(self, max_length: int) -> None:
        """Keeps that many tokens, or drops them if negative."""
        if max_length != 0 or _cropping_to_zero_empties():
            rows = [row.cropped(int(max_length)) for row in self.rows]
            if self.is_recurrent and rows and 0 < len(rows[0]) < self.get_seq_length():
                raise UnsupportedError(
                    "the cache of a model with recurrent layers cannot be cropped; "
                    "keep a copy.deepcopy of the shorter cache, and go on from that"
                )
            self.rows = rows

    def __deepcopy__(self, memo: Any) -> EngineCache:
        return copy.copy(self)

    def __len__(self) -> int:
        return 1 if self.rows else 0

    def __repr__(self) -> str:
        return f"<shardwise cache: {len(self.rows)} rows of {self.get_seq_length()} tokens>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "the keys and values of this cache lie in the engine, split across ranks, and cannot be read or written; "
            "pass the cache on as it is"
        )

    update = to_legacy_cache = __getitem__ = __iter__ = _refuse
