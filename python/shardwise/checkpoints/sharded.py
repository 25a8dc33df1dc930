"""Our pre-sharded folders. The engine reads and writes them; this checks that one belongs to a model."""

from pathlib import Path

from shardwise import _core, devices
from shardwise.checkpoints.views import Tensors
from shardwise.errors import CheckpointError


def adopt_quantization(spec: _core.ModelSpec, saved: _core.ModelSpec, folder: object) -> None:
    """Quantised weights stay as they are."""
    if saved.quantization == _core.WeightFormat.dense:
        return
    devices.refuse_other_width([saved.quantization], spec.quantization, folder)
    spec.copy_formats(saved)


def read_sharded(folder: Path, spec: _core.ModelSpec) -> Tensors:
    """Whether the head is tied depends on the weights, so `spec` takes that from the folder, and its quantisation."""
    saved = _core.ShardedFolder(folder)
    spec.tied_head = saved.spec.tied_head
    comparable = spec.copy()
    if not spec.learned_positions:  # The context is then no property of the weights.
        comparable.context = saved.spec.context
    if difference := saved.spec.first_difference(comparable):
        raise CheckpointError(
            f"{folder / _core.MANIFEST_NAME} belongs to another model: it differs from the config in {difference}; "
            "use the config that these weights were saved with, or save the model again"
        )
    adopt_quantization(spec, saved.spec, folder)
    return saved.tensors
