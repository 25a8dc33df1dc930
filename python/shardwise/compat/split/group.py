"""The processes that run one split model, over torch.distributed."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch

from shardwise.errors import InputError, RankTimeoutError, StateError


class Group:
    """Tensors travel by NCCL if each rank has a GPU of its own, and otherwise by gloo, through host memory."""

    is_multiprocess = True

    def __init__(self, members: Sequence[int], device: torch.device, timeout: float) -> None:
        self.device, self.size, self._timeout = device, len(members), timeout
        self.rank = sorted(members).index(torch.distributed.get_rank())
        self._failure: str | None = None
        self._gloo = self._join(members, "gloo")
        self._nccl = None
        can_use_nccl = device.type == "cuda" and torch.distributed.is_nccl_available()
        gpus = self.exchange(
            "load", str(torch.cuda.get_device_properties(device).uuid if can_use_nccl else "").encode()
        )
        if all(gpus) and len(set(gpus)) == self.size:
            self._nccl = self._join(members, "nccl")

    @property
    def transport(self) -> str:
        return "gloo" if self._nccl is None else "NCCL"

    def _join(self, members: Sequence[int], backend: str) -> Any:
        with self._waiting():
            return torch.distributed.new_group(
                sorted(members), timedelta(seconds=self._timeout), backend, use_local_synchronization=True
            )

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        if self._failure:
            raise StateError(f"the model has failed ({self._failure}); load it again")
        try:
            yield
        except RuntimeError as error:
            if any(words in str(error).lower() for words in ("timed out", "timeout")):
                self._failure = f"rank {self.rank} waited {self._timeout:g} s for the other ranks"
                raise RankTimeoutError(
                    f"{self._failure}; every rank must make the same calls, and if one is only slow, "
                    "set a larger timeout"
                ) from error
            self._failure = f"rank {self.rank} lost touch with the other ranks"
            raise StateError(f"{self._failure}; see their output for the cause") from error

    def _gather(self, mine: torch.Tensor, group: Any) -> list[torch.Tensor]:
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        with self._waiting():
            torch.distributed.all_gather(parts, mine, group)
        return parts

    def exchange(self, topic: str, mine: bytes) -> list[bytes]:
        """Every rank's bytes. Ranks that give different topics are out of step, and all get an error."""
        heading = json.dumps([topic, len(mine)]).encode().ljust(64)
        headings = [json.loads(part) for part in self._gather_bytes(heading)]
        for rank, (theirs, _) in enumerate(headings):
            if theirs != headings[0][0]:
                raise InputError(
                    f"ranks 0 and {rank} are out of step, at {headings[0][0]!r} and at {theirs!r}; "
                    "every rank must make the same calls"
                )
        parts = self._gather_bytes(mine.ljust(max(1, *(length for _, length in headings))))
        return [part[:length] for part, (_, length) in zip(parts, headings, strict=True)]

    def _gather_bytes(self, mine: bytes) -> list[bytes]:
        parts = self._gather(torch.frombuffer(bytearray(mine), dtype=torch.uint8), self._gloo)
        return [part.numpy().tobytes() for part in parts]

    def first_dissenter(self, topic: str, mine: bytes) -> int | None:
        """The first rank whose bytes are not rank 0's."""
        given = self.exchange(topic, mine)
        return next((rank for rank, theirs in enumerate(given) if theirs != given[0]), None)

    def _route(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        if self._nccl is not None and tensor.is_cuda:
            return tensor.contiguous(), self._nccl
        return tensor.cpu().contiguous(), self._gloo

    def add_up(self, mine: torch.Tensor) -> torch.Tensor:
        """In float32 or better. It may overwrite `mine`."""
        total, group = self._route(mine.to(torch.promote_types(mine.dtype, torch.float32)))
        with self._waiting():
            torch.distributed.all_reduce(total, group=group)
        return total.to(mine.device)

    def concatenate(self, mine: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
        """Along the last axis, on which the ranks have these `widths`."""
        parts = self._gather(*self._route(torch.nn.functional.pad(mine, (0, max(widths) - mine.shape[-1]))))
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1).to(mine.device)
