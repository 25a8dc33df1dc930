"""init_inference's `speculate`."""

from pathlib import Path

from shardwise import _core
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.views import Tensors
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.checkpoint import Checkpoint, origin_of
from shardwise.compat.config import InferenceConfig
from shardwise.compat.live import LiveWeights
from shardwise.errors import UnsupportedError
from shardwise.families.wrappers import text_config
from shardwise.speculation import Speculator, Target


class Drafting:
    """Prediction heads and the tokenizer come from `checkpoint=`, or else from the folder that the model came from."""

    def __init__(self, anatomy: Anatomy, settings: InferenceConfig, options: _core.EngineOptions) -> None:
        if settings.speculate is not None and not anatomy.is_causal:
            raise UnsupportedError(
                f"speculate is for models that generate, and a {type(anatomy.model).__name__} does not; omit it"
            )
        self._anatomy, self._settings, self._options = anatomy, settings, options
        self._speculator: Speculator | None = None

    @property
    def summary(self) -> str:
        return self._speculator.summary if self._speculator else ""

    def describe(self, folder: ModelFolder | None, tokenizer_folder: Path | None = None) -> Speculator:
        anatomy, settings, config = self._anatomy, self._settings, self._anatomy.model.config
        target = Target(
            name=config.name_or_path or f"this {config.model_type} model",
            family=anatomy.family,
            spec=anatomy.spec,
            config=text_config(config),
            quantize=settings.quantization,
            folder=folder,
            tokenizer_folder=folder.companions if folder else tokenizer_folder,
        )
        self._speculator = Speculator(settings.speculate, target)
        self._speculator.configure(self._options)
        return self._speculator

    def beside_checkpoint(self, checkpoint: Checkpoint) -> Tensors:
        """The drafter's tensors."""
        if self._settings.speculate is None:
            return {}
        speculator = self._speculator or self.describe(None, checkpoint.folder)
        return speculator.finish(self._options, checkpoint.tensors, self._settings.members)

    def prepare_for_live_model(self) -> None:
        """Raises for a drafter that does not fit, while the model is still whole."""
        if self._settings.speculate is not None:
            origin = origin_of(self._anatomy.model)
            needs_files = self._settings.speculate in (True, "mtp")
            self.describe(ModelFolder(origin) if origin and needs_files else None, origin).read()

    def beside_live_model(self) -> Tensors:
        """The drafter's tensors."""
        if self._speculator is None:
            return {}
        live = LiveWeights(self._anatomy)
        tables = [name for name in ("tokens.weight", "head.weight") if name in live.tensors]
        live.lend(tables if self._speculator.has_tables else [], release=False)
        try:
            return self._speculator.finish(self._options, live.tensors, self._settings.members)
        finally:
            live.lend([], release=False)
