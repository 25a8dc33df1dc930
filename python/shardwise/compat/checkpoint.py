"""init_inference's `checkpoint` and `save_mp_checkpoint_path`."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise import _core, arguments
from shardwise.checkpoints.description import DESCRIPTION_NAME, Description, describe_sharded
from shardwise.checkpoints.files import is_file
from shardwise.checkpoints.folder import ModelFolder, read_companions
from shardwise.checkpoints.views import Tensors
from shardwise.compat.anatomy import Anatomy
from shardwise.errors import ConfigError, Error, NotFoundError
from shardwise.families import describe
from shardwise.text import has_tokenizer

_SETTINGS = "generation_config.json"


def _compare_configs(anatomy: Anatomy, folder: ModelFolder) -> None:
    """Only a warning, since people change a config on purpose, as for a longer context."""
    with contextlib.suppress(Error):  # The folder need not have a config.
        theirs = describe(folder.config())[1]
        theirs.tied_head, theirs.head_bias = anatomy.spec.tied_head, anatomy.spec.head_bias
        if field := anatomy.spec.first_difference(theirs):
            warnings.warn(
                f"the model and {folder.name}'s config.json differ in {field}; using the model's", stacklevel=2
            )


def may_be_quantized(checkpoint: Any) -> bool:
    """Whether it is a description or a pre-sharded folder, whose size the model's config does not tell."""
    if not isinstance(checkpoint, str | os.PathLike):
        return True
    return is_file(Path(checkpoint)) or is_file(Path(checkpoint, _core.MANIFEST_NAME))


def open_checkpoint(anatomy: Anatomy, checkpoint: Any, base_dir: str) -> tuple[Tensors, Path]:
    """Its tensors and its folder. `checkpoint` is a description, the path of one, a folder or a hub name."""
    for name in (head := anatomy.other_parameters()):
        if anatomy.model.get_parameter(name).is_meta:
            raise ConfigError(f"checkpoint= fills the model's body, and {name} would stay empty; use from_pretrained")
    if head:
        warnings.warn(f"checkpoint= fills the model's body, so {head[0]} keeps its values", stacklevel=2)
    if not isinstance(checkpoint, Mapping | str | os.PathLike):
        raise arguments.wrong_type("checkpoint", checkpoint, "a folder, a hub name, or a description or its path")
    if not isinstance(checkpoint, Mapping):
        checkpoint = Path(checkpoint)
        if checkpoint.name == _core.MANIFEST_NAME:
            checkpoint = checkpoint.parent
        if not is_file(checkpoint):
            if checkpoint.suffix == ".json":
                raise NotFoundError(f"checkpoint={str(checkpoint)!r} is not there; correct the path")
            folder = ModelFolder(checkpoint)
            tensors = folder.tensors(anatomy.family, anatomy.spec)
            _compare_configs(anatomy, folder)
            return tensors, folder.companions
        if checkpoint.suffix in (".safetensors", ".bin", ".pt", ".pth"):
            checkpoint = {"type": "ds_model", "checkpoints": [checkpoint.absolute()]}
    description = Description(checkpoint, base_dir)
    return description.tensors(anatomy.family, anatomy.spec), description.folder()


def _origin(model: Any) -> Path | None:
    """Where the model's own files lie, if that is known without the network."""
    from huggingface_hub import try_to_load_from_cache

    name = model.config.name_or_path
    if name and is_file(Path(name, "config.json")):
        return Path(name)
    with contextlib.suppress(ValueError):  # It is no hub name.
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached).parent
    return None


def companions_of(model: Any, checkpoint_folder: Path | None, save_path: str) -> dict[str, bytes]:
    """The live model's config, the tokenizer that its files came with, and a description for `checkpoint=`."""
    companions: dict[str, bytes] = {}
    for folder in (_origin(model), checkpoint_folder):
        if folder and has_tokenizer(folder):
            companions = read_companions(folder)
    companions["config.json"] = model.config.to_json_string(use_diff=True).encode()
    if (settings := getattr(model, "generation_config", None)) is not None:
        # A model that was built from a config alone lacks what the checkpoint's file says, such as more end tokens.
        is_bare = settings == type(settings).from_model_config(model.config)
        theirs = read_companions(checkpoint_folder) if checkpoint_folder and is_bare else {}
        companions[_SETTINGS] = theirs.get(_SETTINGS) or settings.to_json_string().encode()
    return companions | {DESCRIPTION_NAME: describe_sharded(save_path)}
