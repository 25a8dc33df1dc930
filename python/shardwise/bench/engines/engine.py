"""What the benchmark gives an engine, and gets from it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardwise import _core
from shardwise.bench.drafters import Drafting
from shardwise.bench.offloading import Bounds, Rates
from shardwise.bench.timing import Generate
from shardwise.checkpoints.views import Tensors


@dataclass(frozen=True)
class Task:
    """Every engine gets the same weights and threads."""

    config: Any
    spec: _core.ModelSpec
    tensors: Tensors
    dtype: _core.DType
    options: dict[str, Any]  # Of `devices.engine_options`, and a peer's own.
    device: str  # The first rank's.
    threads: int
    batch: int  # The largest.
    length: int  # The longest, with the new tokens.
    has_random_codes: bool = False  # They stand in for the tensors that `spec.formats` quantises.
    drafting: Drafting | None = None  # Only shardwise heeds it.


@dataclass(frozen=True)
class Engine:
    description: str
    dtype: _core.DType  # That its weights really have.
    generate: Generate
    quantization: _core.WeightFormat = _core.WeightFormat.dense
    weight_bytes: int | None = None  # That a step reads, if they are not all of that type.
    speculates: bool = False  # Then a pass over the weights may give several tokens.
    bounds: Callable[[Rates], Bounds] | None = None  # If it offloads.
