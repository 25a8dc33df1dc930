"""Which part of which module each rank keeps."""

import enum
import itertools
from dataclasses import dataclass, field

import torch

from shardwise.errors import ConfigError


class Side(enum.Enum):
    """What a cut divides."""

    OUTPUTS = enum.auto()  # Of a linear layer.
    INPUTS = enum.auto()  # Of a linear layer. The ranks' products are added up.
    VOCABULARY = enum.auto()  # Of an embedding.
    EXPERTS = enum.auto()  # The inner columns of each MLP in a stack of experts.


@dataclass(frozen=True)
class Cut:
    side: Side
    spans: list[slice]  # By rank.
    is_alone: bool = False  # It takes and gives whole tensors, so the modules around it notice nothing.

    @property
    def axis(self) -> int:
        """Of the weight."""
        return 1 if self.side is Side.INPUTS else 0


@dataclass(frozen=True)
class ParameterCut:
    axis: int
    spans: list[slice]
    pieces: int = 1  # Projections that lie one after the other along the axis, and are each cut alike.

    def part(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        span = self.spans[rank]
        pieces = whole.detach().chunk(self.pieces, self.axis)
        return torch.cat([piece.narrow(self.axis, span.start, span.stop - span.start) for piece in pieces], self.axis)


@dataclass
class Layout:
    """The keys are paths in the model, and each list has an entry for each rank."""

    cuts: dict[str, Cut] = field(default_factory=dict)
    head_tables: dict[str, list[slice]] = field(default_factory=dict)  # Parameters whose last axis is the heads.
    sizes: dict[str, list[int]] = field(default_factory=dict)  # Attributes, such as a number of heads.

    def add(self, other: "Layout") -> None:
        self.cuts |= other.cuts
        self.head_tables |= other.head_tables
        self.sizes |= other.sizes

    def cut_alone(self, model: torch.nn.Module, paths: set[str]) -> None:
        """Takes these cuts out of their blocks. Each then takes and gives whole tensors, so no other code can tell."""
        in_blocks = [path for path, cut in self.cuts.items() if not cut.is_alone]

        def is_still_cut(attribute: str) -> bool:
            while not (block := {path for path in in_blocks if is_inside(path, attribute)}):
                attribute = parent_of(attribute)
            return not block <= paths

        self.sizes = {path: sizes for path, sizes in self.sizes.items() if is_still_cut(path)}
        self.head_tables = {path: spans for path, spans in self.head_tables.items() if is_still_cut(path)}
        for path in paths:
            rows, ranks = len(model.get_submodule(path).weight), len(self.cuts[path].spans)
            self.cuts[path] = Cut(Side.OUTPUTS, even_spans(rows, ranks, f"rows of {path}"), is_alone=True)

    def parameters(self, model: torch.nn.Module) -> dict[str, ParameterCut]:
        found = {path: ParameterCut(-1, spans) for path, spans in self.head_tables.items()}
        for path, cut in self.cuts.items():
            if cut.side is Side.EXPERTS:
                found[f"{path}.gate_up_proj"] = ParameterCut(1, cut.spans, pieces=2)
                found[f"{path}.down_proj"] = ParameterCut(2, cut.spans)
            else:
                found[f"{path}.weight"] = ParameterCut(cut.axis, cut.spans)
            if cut.side is Side.OUTPUTS and model.get_submodule(path).bias is not None:
                found[f"{path}.bias"] = ParameterCut(0, cut.spans)
        return found


def even_spans(count: int, ranks: int, what: str) -> list[slice]:
    if ranks > count:
        raise ConfigError(f"tp_size={ranks} is more than the {count} {what}; use {count} or fewer")
    return list(itertools.starmap(slice, itertools.pairwise(count * rank // ranks for rank in range(ranks + 1))))


def scaled(spans: list[slice], factor: int) -> list[slice]:
    return [slice(span.start * factor, span.stop * factor) for span in spans]


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def is_inside(path: str, ancestor: str) -> bool:
    return not ancestor or path.startswith(f"{ancestor}.")


def is_in_a_layer(path: str) -> bool:
    return any(name.isdecimal() for name in path.split("."))


def owner_of(model: torch.nn.Module, path: str) -> tuple[torch.nn.Module, str]:
    """The module that has this attribute, and the attribute's name."""
    return model.get_submodule(parent_of(path)), last_name(path)


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Any other, such as a quantised or an offloaded one, does more than a product with its `weight`."""
    return (
        type(module).forward is torch.nn.Linear.forward
        and "forward" not in vars(module)
        and type(module._parameters.get("weight")) is torch.nn.Parameter
    )
