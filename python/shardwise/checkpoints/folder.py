"""A Hugging Face model folder, on disk or on the hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from shardwise import arguments
from shardwise.checkpoints.safetensors import StoredTensor, read_header
from shardwise.errors import CheckpointError, ConfigError, NotFoundError
from shardwise.families import family_of

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "*config.json",
    _INDEX,
    "tokenizer.*",
    "vocab.json",
    "merges.txt",
    "*tokens*.json",
    "chat_template.*",
]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, so that a byte-order mark is understood.
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}; correct the file or download it again") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object; correct the file or download it again")
    return content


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

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike):
            raise arguments.wrong_type("model", model, "a hub name or a folder")
        self.name = os.fspath(model)
        self._revision = revision
        self.path = Path(os.path.expanduser(self.name))  # noqa: PTH111 - Path.expanduser raises on unknown users
        self._on_hub = not (self.name and os.path.isdir(self.path))  # noqa: PTH112 - Path.is_dir raises on odd names
        if self._on_hub:
            self.path = self._download(_SMALL_FILES, quietly=True)
            self._revision = self.path.name  # The commit, so that later files belong with these.
        elif revision is not None:
            raise ConfigError(f"revision={revision!r} applies to hub models, and {self.name} is a folder; omit it")

    def _download(self, patterns: list[str], *, quietly: bool) -> Path:
        from huggingface_hub import snapshot_download

        if os.path.isfile(self.name):  # noqa: PTH113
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
        if not (self.path / "config.json").is_file():
            raise NotFoundError(f"{self.name} has no config.json; give a folder that save_pretrained wrote")
        return read_json(self.path / "config.json")

    def config(self) -> Any:
        fields = self._config_fields()
        return make_config(family_of(fields.pop("model_type", None)).model_type, fields)

    def generation_config(self) -> dict[str, Any]:
        """Older models keep these settings in config.json."""
        path = self.path / "generation_config.json"
        if path.is_file():
            return read_json(path)
        from transformers import GenerationConfig

        names = GenerationConfig().to_dict()
        settings = {name: value for name, value in self._config_fields().items() if name in names}
        return {"eos_token_id": getattr(self.config(), "eos_token_id", None), **settings}

    def tensors(self) -> dict[str, StoredTensor]:
        names = self._weight_files()
        if self._on_hub and not all((self.path / name).is_file() for name in names):
            self._download(names, quietly=False)
        tensors: dict[str, StoredTensor] = {}
        for name in names:
            if not (self.path / name).is_file():
                raise NotFoundError(
                    f"{self.name} has no {name}; shardwise reads safetensors weights, "
                    "so restore the file or save the model again with save_pretrained"
                )
            for tensor in read_header(self.path / name):
                if tensor.name in tensors:
                    raise CheckpointError(
                        f"tensor {tensor.name} is in both {tensors[tensor.name].path} and {tensor.path}; "
                        "save or download the model again"
                    )
                tensors[tensor.name] = tensor
        return tensors

    def _weight_files(self) -> list[str]:
        index = self.path / _INDEX
        if (self.path / _WEIGHTS).is_file() or not index.is_file():
            return [_WEIGHTS]
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError(f"{index} has no weight_map of file names; save or download the model again")
        for name in files.values():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise CheckpointError(f"{index} names {name}, which is outside the model's folder; correct it")
        return sorted(set(files.values()))


def make_config(model_type: str, fields: dict[str, Any]) -> Any:
    """transformers' config for these fields, which brings its defaults and its older spellings."""
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[model_type].from_dict(dict(fields))
    except Exception as error:  # Its validators raise classes of their own.
        raise ConfigError(f"transformers rejects the model's config: {error}; correct config.json") from error
