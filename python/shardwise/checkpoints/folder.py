"""A model folder, Hugging Face's or pre-sharded, on disk or on the hub."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwise import _core, arguments
from shardwise.checkpoints.description import DESCRIPTION_NAME, Description
from shardwise.checkpoints.files import is_file, read_json, read_tensors, require_inside
from shardwise.checkpoints.sharded import adopt_quantization, read_sharded
from shardwise.checkpoints.views import Tensors, canonical_tensors
from shardwise.errors import CheckpointError, ConfigError, NotFoundError
from shardwise.extras import from_transformers
from shardwise.families import describe, family_of
from shardwise.families.family import Family

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # Either may instead have an index of several files.
_TOKENIZER_FILES = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]
_COMPANIONS = ["config.json", "generation_config.json", *_TOKENIZER_FILES]
_LISTS_OF_WEIGHTS = [*(f"{name}.index.json" for name in _WEIGHTS), _core.MANIFEST_NAME, DESCRIPTION_NAME]


def read_companions(folder: Path) -> dict[str, bytes]:
    """The small files that are saved with a model's weights."""
    return {name: (folder / name).read_bytes() for name in _COMPANIONS if is_file(folder / name)}


@contextlib.contextmanager
def _progress_bars_off() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if are_progress_bars_disabled() or os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):  # The user has chosen.
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


class ModelFolder:
    """A hub model's weights are downloaded only when they are asked for."""

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, *, config_only: bool = False
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise arguments.wrong_type("model", model, "a hub name or a folder")
        self.name = os.fspath(model)
        self._revision = revision
        self.path = Path(os.path.expanduser(self.name))  # noqa: PTH111 - Path.expanduser raises on unknown users
        self.on_hub = not (self.name and os.path.isdir(self.path))  # noqa: PTH112 - Path.is_dir raises on odd names
        if self.on_hub:
            self.path = self._download(
                ["config.json", _core.MANIFEST_NAME] if config_only else _COMPANIONS + _LISTS_OF_WEIGHTS, quietly=True
            )
            self._revision = self.path.name  # The commit, so that later files belong with these.
        elif revision is not None:
            raise ConfigError(f"revision={revision!r} applies to hub models, and {self.name} is a folder; omit it")
        self.is_sharded = is_file(self.path / _core.MANIFEST_NAME) and not (self.on_hub and config_only)
        self.companions = _core.companions_folder(self.path) if self.is_sharded else self.path

    def _download(self, patterns: list[str], *, quietly: bool) -> Path:
        from huggingface_hub import snapshot_download

        if is_file(self.name):
            raise NotFoundError(f"{self.name} is a file; give the folder that holds config.json and the weights")
        try:
            with _progress_bars_off() if quietly else contextlib.nullcontext():
                return Path(snapshot_download(self.name, revision=self._revision, allow_patterns=patterns))
        except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
            reason = str(error).strip().partition("\n")[0]
            raise NotFoundError(
                f"{self.name!r} is no folder, and could not be fetched from the hub ({reason}); "
                "check the name, the revision, the network and your access"
            ) from error

    def _config_fields(self) -> dict[str, Any]:
        if not is_file(self.companions / "config.json"):
            raise NotFoundError(f"{self.name} has no config.json; give a folder that save_pretrained wrote")
        return read_json(self.companions / "config.json")

    def config(self) -> Any:
        fields = self._config_fields()
        return make_config(family_of(fields.pop("model_type", None)).model_type, fields)

    def describe(self, quantization: _core.Quantization) -> tuple[Family, _core.ModelSpec]:
        family, spec = describe(self.config())
        spec.quantization = quantization
        if is_file(self.path / _core.MANIFEST_NAME):
            adopt_quantization(spec, _core.saved_spec(self.path), self.name)
        return family, spec

    def generation_config(self) -> dict[str, Any]:
        """Older models keep these settings in config.json."""
        path = self.companions / "generation_config.json"
        if path.is_file():
            return read_json(path)
        names = from_transformers("GenerationConfig")().to_dict()
        settings = {name: value for name, value in self._config_fields().items() if name in names}
        return {"eos_token_id": getattr(self.config(), "eos_token_id", None), **settings}

    def tensors(self, family: Family, spec: _core.ModelSpec) -> Tensors:
        if self.is_sharded:
            self._fetch(["rank-*.safetensors"])
            return read_sharded(self.path, spec)
        for name in _WEIGHTS:
            if paths := self._weight_files(name):
                return canonical_tensors(family, spec, read_tensors(paths))
        if is_file(self.path / DESCRIPTION_NAME):
            self._fetch(["*.pt"])
            return Description(self.path / DESCRIPTION_NAME).tensors(family, spec)
        raise NotFoundError(
            f"{self.name} has no {', '.join(_WEIGHTS)}, index of them or {_core.MANIFEST_NAME}; "
            "restore the weights, or save the model again"
        )

    def has_whole_weights(self) -> bool:
        """Whether transformers could read them. A hub model's must have been fetched."""
        names = (*_WEIGHTS, *(f"{name}.index.json" for name in _WEIGHTS))
        return not self.is_sharded and any(is_file(self.path / name) for name in names)

    def _fetch(self, patterns: list[str]) -> None:
        if self.on_hub and not all(is_file(self.path / name) for name in patterns):
            self._download(patterns, quietly=False)

    def _weight_files(self, single: str) -> list[Path]:
        index = self.path / f"{single}.index.json"
        if is_file(self.path / single) or not is_file(index):
            self._fetch([single])
            return [self.path / single] if is_file(self.path / single) else []
        files = read_json(index).get("weight_map")
        if not files or not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError(f"{index} has no weight_map of file names; save or download the model again")
        names = sorted(set(files.values()))
        for name in names:
            require_inside(name, index)
        self._fetch(names)
        return [self.path / name for name in names]


def make_config(model_type: str, fields: dict[str, Any]) -> Any:
    """transformers' config for these fields, which brings its defaults and its older spellings."""
    classes = from_transformers("CONFIG_MAPPING")
    try:
        return classes[model_type].from_dict(dict(fields))
    except Exception as error:  # Its validators raise classes of their own.
        raise ConfigError(f"transformers rejects the model's config: {error}; correct config.json") from error
