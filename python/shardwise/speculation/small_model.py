"""A smaller model with the same tokenizer as a drafter."""

from pathlib import Path

from shardwise import _core
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.views import Tensors
from shardwise.errors import ConfigError, UnsupportedError
from shardwise.speculation.drafter import Drafter, Target
from shardwise.text import Tokenizer, has_tokenizer

_MAX_PADDING = 1024  # Rows by which the token tables of two models with one tokenizer may differ.
_ADVICE = "use a drafter with the model's tokenizer"


def _require_same_tokens(ours: Path, theirs: Path) -> None:
    """Added tokens may differ, since the releases of a family rename their reserved ones."""
    drafter, model = Tokenizer.from_folder(ours), Tokenizer.from_folder(theirs)
    assert drafter is not None
    assert model is not None
    if difference := drafter.first_difference(model):
        index, *spellings = difference
        own, wanted = ("unused" if token is None else repr(token) for token in spellings)
        raise ConfigError(f"token {index} is {own} in its tokenizer and {wanted} in the model's; {_ADVICE}")


class SmallModel(Drafter):
    def __init__(self, folder: ModelFolder, target: Target) -> None:
        self.name, self._folder = folder.name, folder
        self._family, model = folder.describe(_core.WeightFormat.dense)
        if not model.causal:
            raise UnsupportedError("it is an encoder, and predicts no next token; use a decoder")
        if target.tokenizer_folder and has_tokenizer(target.tokenizer_folder) and has_tokenizer(folder.companions):
            _require_same_tokens(folder.companions, target.tokenizer_folder)
        elif abs(model.vocabulary - target.spec.vocabulary) > _MAX_PADDING:
            raise ConfigError(
                f"it has vocab_size={model.vocabulary}, and the model has {target.spec.vocabulary}; {_ADVICE}"
            )
        if model.quantization == _core.WeightFormat.dense:
            model.quantization = target.quantize
        self.spec = _core.DraftSpec()
        self.spec.kind, self.spec.model = _core.DraftKind.MODEL, model

    def read(self) -> Tensors:
        # EAGLE-1 and EAGLE-2 have the config of a whole model, and differ from one only in their tensors.
        if "fc.weight" in self._folder.stored_tensors():
            raise UnsupportedError(
                "it has fc.weight and no draft_vocab_size, so it holds EAGLE-1 or EAGLE-2 heads, which shardwise "
                "does not implement; use EAGLE-3, DFlash or DSpark heads"
            )
        model = self.spec.model
        tensors = self._folder.tensors(self._family, model)
        self.spec.model = model
        return tensors
