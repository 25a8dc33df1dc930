"""Keeps the processes of a team in step while transformers' own loop runs in each of them."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
import transformers


class Team(Protocol):
    @property
    def is_team(self) -> bool: ...

    @property
    def device(self) -> torch.device: ...

    def exchange(self, topic: str, mine: bytes) -> list[bytes]: ...


def all_agree(team: Team, topic: str, mine: bool) -> bool:
    return all(team.exchange(topic, b"yes" * mine))


def _generators(device: torch.device) -> list[torch.Generator]:
    """The device's own is the last."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def _take_from_rank_0(team: Team, generator: torch.Generator) -> bool:
    """Whether that changed the generator."""
    mine: bytes = generator.get_state().numpy().tobytes()
    theirs = team.exchange("random state", mine)[0]
    generator.set_state(torch.frombuffer(bytearray(theirs), dtype=torch.uint8))
    return theirs != mine


def align_device_generator(team: Team) -> None:
    """As DeepSpeed does once, so that a script's own sampling loop draws alike on every rank."""
    if team.is_team:
        _take_from_rank_0(team, _generators(team.device)[-1])


@contextlib.contextmanager
def rank_0_randomness(team: Team) -> Iterator[None]:
    """Every rank draws what rank 0 draws. One that had a state of its own gets it back afterwards."""
    with contextlib.ExitStack() as undo:
        for generator in _generators(team.device) if team.is_team else []:
            before = generator.get_state()
            if _take_from_rank_0(team, generator):
                undo.callback(generator.set_state, before)
        yield


class AgreedCriteria(transformers.StoppingCriteriaList):  # type: ignore[misc]
    """A row stops on all ranks as soon as it does on one, since a clock or a flag may differ between them."""

    def __init__(self, team: Team, criteria: Any) -> None:
        super().__init__(criteria)
        self._team = team

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        mine = super().__call__(*args, **kwargs)
        votes = self._team.exchange(f"stop {len(mine)} rows", np.packbits(mine.cpu().numpy()).tobytes())
        stopped = np.bitwise_or.reduce([np.frombuffer(vote, np.uint8) for vote in votes])
        return torch.from_numpy(np.unpackbits(stopped, count=len(mine))).to(mine.device, torch.bool)
