"""The small layers that follow the pooling, on float32 rows [inputs, width]."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from shardwise.checkpoints.comparison import matrices_of
from shardwise.checkpoints.tensors import StoredTensor
from shardwise.errors import CheckpointError

Rows = npt.NDArray[np.float32]
Layer = Callable[[Rows], Rows]

_erf = np.vectorize(math.erf, otypes=[np.float32])

# By the names of PyTorch's classes.
ACTIVATIONS: dict[str, Layer] = {
    "GELU": lambda rows: rows * (1 + _erf(rows / math.sqrt(2))) / 2,
    "Identity": lambda rows: rows,
    "ReLU": lambda rows: np.maximum(rows, 0),
    "Sigmoid": lambda rows: np.exp(-np.logaddexp(0, -rows)),
    "Tanh": np.tanh,
}


def normalize(rows: Rows) -> Rows:
    unit: Rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return unit


@dataclass(frozen=True)
class Linear:
    weight: Rows  # [outputs, inputs]
    bias: Rows | None

    def __call__(self, rows: Rows) -> Rows:
        # Unlike BLAS, einsum gives a row the same bits in any batch, and starts no threads beside the engine's.
        product: Rows = np.einsum("ri,oi->ro", rows, self.weight)
        return product if self.bias is None else product + self.bias


@dataclass(frozen=True)
class Residual:
    branch: tuple[Layer, Layer]
    shortcut: Layer

    def __call__(self, rows: Rows) -> Rows:
        linear, activation = self.branch
        return activation(linear(rows)) + self.shortcut(rows)


def read_linear(stored: Mapping[str, StoredTensor], name: str, inputs: int, source: str, *, bias: bool) -> Linear:
    def values(parameter: str, shape: Callable[[StoredTensor], tuple[int, ...]]) -> Rows:
        if (tensor := stored.get(f"{name}.{parameter}")) is None or not tensor.span:
            raise CheckpointError(f"{source} has no tensor {name}.{parameter}; save or download the model again")
        tensor.element_type()
        if tensor.shape != shape(tensor):
            raise CheckpointError(
                f"{tensor} has shape {list(tensor.shape)} where the model needs {list(shape(tensor))}; "
                "use the files that belong together"
            )
        return matrices_of({name: tensor})[name].rows(0, tensor.shape[0]).reshape(tensor.shape)

    weight = values("weight", lambda tensor: (*tensor.shape[:1], inputs))
    return Linear(weight, values("bias", lambda _: (len(weight),)) if bias else None)
