"""Keeps the processes of a model in step while transformers' own loop runs in each of them."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
import transformers


class ProcessGroup(Protocol):
    @property
    def is_multiprocess(self) -> bool: ...

    @property
    def device(self) -> torch.device: ...

    def exchange(self, topic: str, mine: bytes) -> list[bytes]: ...


def all_agree(group: ProcessGroup, topic: str, mine: bool) -> bool:
    return all(group.exchange(topic, b"yes" * mine))


def _generators(device: torch.device) -> list[torch.Generator]:
    """The device's own is the last."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def _take_from_rank_0(group: ProcessGroup, generator: torch.Generator) -> bool:
    """Whether that changed the generator."""
    mine: bytes = generator.get_state().numpy().tobytes()
    theirs = group.exchange("random state", mine)[0]
    generator.set_state(torch.frombuffer(bytearray(theirs), dtype=torch.uint8))
    return theirs != mine


def align_device_generator(group: ProcessGroup) -> None:
    """As DeepSpeed does once, so that a script's own sampling loop draws alike on every rank."""
    if group.is_multiprocess:
        _take_from_rank_0(group, _generators(group.device)[-1])


@contextlib.contextmanager
def rank_0_randomness(group: ProcessGroup) -> Iterator[None]:
    """Every rank draws what rank 0 draws. One that had a state of its own gets it back afterwards."""
    with contextlib.ExitStack() as undo:
        for generator in _generators(group.device) if group.is_multiprocess else []:
            before = generator.get_state()
            if _take_from_rank_0(group, generator):
                undo.callback(generator.set_state, before)
        yield


class AgreedCriteria(transformers.StoppingCriteriaList):  # type: ignore[misc]
    """A row stops on all ranks as soon as it does on one, since a clock or a flag may differ between them."""

    def __init__(self, group: ProcessGroup, criteria: Any) -> None:
        super().__init__(criteria)
        self._group = group

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        mine = super().__call__(*args, **kwargs)
        votes = self._group.exchange(f"stop {len(mine)} rows", np.packbits(mine.cpu().numpy()).tobytes())
        stopped = np.bitwise_or.reduce([np.frombuffer(vote, np.uint8) for vote in votes])
        return torch.from_numpy(np.unpackbits(stopped, count=len(mine))).to(mine.device, torch.bool)
