"""A model folder, Hugging Face's, PEFT's or pre-sharded, on disk or on the hub."""

import functools
import os
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise._util.extras import from_transformers
from shardwise.checkpoints.adapter import Adapter
from shardwise.checkpoints.adapter_config import AdapterConfig
from shardwise.checkpoints.companions import (
    COMPANIONS,
    SETTINGS_NAME,
    TOWER_NAME,
    VOCABULARIES,
    pack_head,
    read_companions,
)
from shardwise.checkpoints.files import is_file, read_json, read_tensors
from shardwise.checkpoints.module_files import LIST_NAME, MODULE_FILES, ModuleFiles
from shardwise.checkpoints.quantized.config import MODELOPT_NAME, read_quantization
from shardwise.checkpoints.quantized.quantization import Quantization
from shardwise.checkpoints.repository import Repository, Token
from shardwise.checkpoints.sharded import adopt_quantization
from shardwise.checkpoints.tensors import StoredTensor
from shardwise.checkpoints.unused import is_task_head
from shardwise.checkpoints.views import Tensors
from shardwise.checkpoints.weights import LISTS_OF_WEIGHTS, Weights, holds_weights, indexed_names
from shardwise.errors import ConfigError, NotFoundError
from shardwise.families import describe, family_of
from shardwise.families.family import Family
from shardwise.families.wrappers import WRAPPERS, text_config


class ModelFolder:
    """A hub model's weights are downloaded only when they are asked for.

    For an adapter, `path` and the config are the base model's. `companions` is the folder of the tokenizer.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        *,
        subfolder: str | os.PathLike[str] | None = None,
        token: Token = None,
        config_only: bool = False,
    ) -> None:
        small = [_core.MANIFEST_NAME] if config_only else [*COMPANIONS, *MODULE_FILES, *LISTS_OF_WEIGHTS]
        self._first = [MODELOPT_NAME, *small]
        self._given = self._base = Repository(model, revision, subfolder, token, first=self._first)
        self.name = self._given.name
        self._adapter_config: AdapterConfig | None = None
        if self._given.has(_core.ADAPTER_CONFIG_NAME):
            self._adapter_config = AdapterConfig(self._given.path / _core.ADAPTER_CONFIG_NAME)
            self._base = self._find_base(self._adapter_config, token)
        self.path, self.on_hub = self._base.path, self._base.on_hub
        self.adapter_path = self._given.path if self._adapter_config else None
        self.is_sharded = self._base.has(_core.MANIFEST_NAME) and not (self.on_hub and config_only)
        self._own = _core.companions_folder(self.path) if self.is_sharded else self.path
        has_other_tokenizer = self._given is not self._base and any(map(self._given.has, VOCABULARIES))
        self.companions = self._given.path if has_other_tokenizer else self._own

    def _find_base(self, adapter: AdapterConfig, token: Token) -> Repository:
        """As in transformers, an adapter on the hub goes with the model that it names, whatever lies beside it."""
        given = self._given
        if given.has("config.json") and (not adapter.base or (not given.on_hub and holds_weights(given))):
            return given
        if not adapter.base:
            raise NotFoundError(
                f"{self.name} is an adapter, and its {_core.ADAPTER_CONFIG_NAME} names no base model; "
                "set base_model_name_or_path, or put the adapter's files beside the base model's"
            )
        revision = None if os.path.isdir(adapter.base) else adapter.base_revision  # noqa: PTH112 - odd names
        try:
            base = Repository(adapter.base, revision, None, token, first=self._first)
        except NotFoundError as error:
            raise NotFoundError(f"{self.name} is an adapter whose base_model_name_or_path {error}") from error
        if base.has(_core.ADAPTER_CONFIG_NAME) and base.path.resolve() != given.path.resolve():
            raise ConfigError(
                f"{self.name} is an adapter of {base.name}, which has an adapter too; "
                "merge that one with shardwise shard, and name the result in base_model_name_or_path"
            )
        return base

    def config_fields(self) -> dict[str, Any]:
        """As config.json has them."""
        if not is_file(self._own / "config.json"):
            raise NotFoundError(f"{self._base.name} has no config.json; give a folder that save_pretrained wrote")
        return read_json(self._own / "config.json")

    def whole_config(self) -> Any:
        """Of a model that may have a vision tower as well."""
        fields = self.config_fields()
        model_type = fields.pop("model_type", None)
        return make_config(model_type if model_type in WRAPPERS else family_of(model_type, fields).model_type, fields)

    def config(self) -> Any:
        """Of the part that the engine runs."""
        return text_config(self.whole_config())

    def describe(self, quantization: _core.WeightFormat) -> tuple[Family, _core.ModelSpec]:
        family, spec = describe(self.config())
        spec.quantization = quantization
        self.estimate_formats(family, spec)
        return family, spec

    def _own_fields(self) -> dict[str, Any]:
        return self.config_fields() if is_file(self._own / "config.json") else {}  # init_inference brings its own.

    @functools.cached_property
    def quantization(self) -> Quantization | None:
        """How the publisher has quantised the weights. A pre-sharded folder's manifest says that for itself."""
        modelopt = read_json(self.path / MODELOPT_NAME) if self._base.has(MODELOPT_NAME) else None
        quantization = read_quantization(self._own_fields(), modelopt)
        if quantization and self._adapter_config:
            raise ConfigError(
                f"{self.name} is an adapter, which cannot be merged into the quantised weights of {self._base.name}; "
                "use the unquantised base model and quantize as it loads, or load the base and give the adapter as lora"
            )
        return quantization

    def estimate_formats(self, family: Family, spec: _core.ModelSpec) -> None:
        """Gives `spec` the formats of quantised weights without reading any. `tensors` gives it the true ones."""
        if self._base.has(_core.MANIFEST_NAME):
            adopt_quantization(spec, _core.saved_spec(self.path), self.name)
        elif self.quantization:
            self.quantization.refuse_other_width(spec.quantization, self.name)
            fields, spec.quantization = self._own_fields(), _core.WeightFormat.dense
            parts = (part for part in (fields, fields.get("text_config")) if isinstance(part, dict))
            dtype = next((part[key] for part in parts for key in ("dtype", "torch_dtype") if part.get(key)), None)
            spec.formats = self.quantization.estimate_formats(family, spec, dtype)

    def correct_formats(self, family: Family, spec: _core.ModelSpec) -> None:
        """Replaces that estimate with what the tensors' headers say, if the folder is on disk with all of them."""
        if self.on_hub or self.is_sharded or not self.quantization or not holds_weights(self._base):
            return
        if self._weights.are_complete():
            self._weights.tensors(family, spec)

    def _settings_path(self) -> Path | None:
        folders = [self._own] if self._given is self._base else [self._given.path, self._own]
        return next((folder / SETTINGS_NAME for folder in folders if is_file(folder / SETTINGS_NAME)), None)

    def generation_config(self) -> dict[str, Any]:
        """Older models keep these settings in config.json."""
        if path := self._settings_path():
            return read_json(path)
        names = from_transformers("GenerationConfig")().to_dict()
        settings = {name: value for name, value in self.config_fields().items() if name in names}
        return {"eos_token_id": getattr(self.config(), "eos_token_id", None), **settings}

    def companion_files(self) -> dict[str, bytes]:
        """The small files to save with the weights, by name."""
        files, settings = read_companions(self._own, self.companions), self._settings_path()
        return files | ({SETTINGS_NAME: settings.read_bytes()} if settings else {})

    def module_files(self) -> ModuleFiles | None:
        """sentence-transformers' files, if there are any. An adapter without them has its base model's."""
        if self._given is not self._base and self._given.has(LIST_NAME):
            return ModuleFiles(self._given, self._given.path, is_flat=False)
        return ModuleFiles(self._base, self._own, is_flat=self.is_sharded) if is_file(self._own / LIST_NAME) else None

    @functools.cached_property
    def _weights(self) -> Weights:
        return Weights(self._base, self._own_fields(), lambda: self.quantization)

    @functools.cached_property
    def _adapter(self) -> Adapter:
        assert self._adapter_config is not None
        return Adapter(self._given, self._adapter_config)

    @property
    def adapter(self) -> Adapter | None:
        return self._adapter if self._adapter_config else None

    def tensors(self, family: Family, spec: _core.ModelSpec) -> Tensors:
        """With the adapter merged, if there is one."""
        base = self._weights.tensors(family, spec)
        return self._adapter.merge(family, spec, base) if self._adapter_config else base

    def adapter_unties_head(self, family: Family, spec: _core.ModelSpec) -> bool:
        """Whether the head takes memory of its own once the adapter is merged. No base weights are read."""
        return self._adapter_config is not None and self._adapter.unties_head(family, spec)

    def stored_tensors(self) -> dict[str, StoredTensor]:
        """By the files' own names, for the parts of a model that stay in PyTorch."""
        return self._weights.stored | (self._adapter.replacements if self._adapter_config else {})

    def tower_tensors(self) -> dict[str, StoredTensor]:
        """The base model's tensors among which its vision tower's are, if it has one."""
        if not self.is_sharded:
            return self._weights.stored
        self._base.fetch([TOWER_NAME])
        return read_tensors([self._own / TOWER_NAME] if is_file(self._own / TOWER_NAME) else [])

    def tensor_names(self) -> list[str] | None:
        """The files' own names of the base model's tensors. None if only downloading the weights would tell."""
        if (names := indexed_names(self._base)) is not None:
            return names
        return list(self._weights.stored) if holds_weights(self._base) else None

    def head_file(self, family: Family, spec: _core.ModelSpec) -> dict[str, bytes]:
        """The companion with the task head, if the weights have one."""
        return pack_head({name: t for name, t in self.stored_tensors().items() if is_task_head(name, family, spec)})

    def has_whole_weights(self) -> bool:
        """Whether transformers could read the base model's, with no other package."""
        return self._weights.are_whole and not self.quantization


def _untagged(value: Any) -> Any:
    """A copy in which {"__float__": "Infinity"}, as transformers writes what JSON lacks, is that number."""
    if isinstance(value, dict):
        is_tag = value.keys() == {"__float__"}
        return float(value["__float__"]) if is_tag else {name: _untagged(each) for name, each in value.items()}
    return [_untagged(each) for each in value] if isinstance(value, list) else value


def make_config(model_type: str, fields: dict[str, Any]) -> Any:
    """transformers' config for these fields, which brings its defaults and its older spellings."""
    classes = from_transformers("CONFIG_MAPPING")
    if model_type not in classes:
        raise ConfigError(
            f"{model_type} models need a newer transformers than {from_transformers('__version__')} to read their "
            "config; run pip install --upgrade transformers"
        )
    try:
        return classes[model_type].from_dict(_untagged(fields))
    except Exception as error:  # Its validators raise classes of their own.
        raise ConfigError(f"transformers rejects the model's config: {error}; correct config.json") from error
