"""A folder may hold its weights in several formats. This finds them, and makes sure that they agree."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwise.checkpoints.comparison import Matrix, first_difference, is_table
from shardwise.checkpoints.files import is_file, read_json, require_inside
from shardwise.checkpoints.repository import Repository
from shardwise.errors import CheckpointError, NotFoundError

_log = logging.getLogger("shardwise.checkpoints")

INDEX = ".index.json"
_STUB_BYTES = 512  # Git LFS leaves a smaller file in place of one that was not pulled.
# Copying or cloning a folder writes its files in any order, so times that lie closer than this tell nothing.
_COPYING_SECONDS = 600


@dataclass(frozen=True)
class WeightSet:
    """A file of tensors, or an index, a manifest or a description of several."""

    repository: Repository
    name: str

    @property
    def path(self) -> Path:
        return self.repository.path / self.name

    def weight_map(self) -> dict[str, str]:
        """For an index: the file of each tensor."""
        files = read_json(self.path).get("weight_map")
        if not files or not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError(f"{self.path} has no weight_map of file names; save or download the model again")
        return files

    def files(self) -> list[Path]:
        """For a file of tensors or an index."""
        if not self.name.endswith(INDEX):
            return [self.path]
        names = sorted(set(self.weight_map().values()))
        for name in names:
            require_inside(name, self.path)
        self.repository.fetch(names)
        return [self.repository.path / name for name in names]

    def is_remnant(self) -> bool:
        """Whether it holds no weights, as an index whose files were removed."""
        if self.name.endswith(".json") and not self.name.endswith(INDEX):
            return False
        try:
            return not all(is_file(path) and path.stat().st_size >= _STUB_BYTES for path in self.files())
        except CheckpointError:
            return True


def find_sets(repository: Repository, formats: Sequence[Sequence[str]]) -> Iterator[WeightSet]:
    """Of a hub model only the first format that it has, as transformers would download no other.

    A format is a file's name, and then those of its indexes, which must have been fetched.
    """
    for names in formats:
        repository.fetch(names[:1], quietly=any(map(repository.has, names)))
        found = [WeightSet(repository, name) for name in names if repository.has(name)]
        yield from found
        if found and repository.on_hub:
            return


def _read_in_full(newer_by: float) -> Callable[[str], bool]:
    """The likelier it is that the other set is the later work, the more of it is read."""
    return lambda name: newer_by > (0 if is_table(name) else _COPYING_SECONDS)


def refuse_rivals(sets: Sequence[WeightSet], read: Callable[[WeightSet], Mapping[str, Matrix]]) -> None:
    """Raises unless the first set, which is the one to load, agrees with each other one or is clearly newer."""
    chosen, rivals = sets[0], [rival for rival in sets[1:] if not rival.is_remnant()]
    ours = read(chosen) if rivals else {}
    for rival in rivals:
        # The files of a hub model have the times of their download.
        newer_by = 0 if chosen.repository.on_hub else rival.path.stat().st_mtime - chosen.path.stat().st_mtime
        try:
            theirs = read(rival)
        except NotFoundError:  # A description whose files are gone.
            continue
        except CheckpointError as error:
            difference = f"{rival.name} cannot be read as this model: {str(error).rpartition('; ')[0]}"
        else:
            name = first_difference(ours, theirs, _read_in_full(newer_by))
            if name is None:
                continue
            difference = f"they differ in {name}"
        both = f"{chosen.repository.name} holds two sets of weights, {chosen.name} and {rival.name}, and {difference}"
        if newer_by >= -_COPYING_SECONDS:
            raise CheckpointError(f"{both}; move the one that you do not want out of the folder")
        _log.warning("%s; loading %s, which is newer", both, chosen.name)
