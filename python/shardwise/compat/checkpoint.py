"""init_inference's `checkpoint` and `save_mp_checkpoint_path`."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise import _core, arguments
from shardwise.checkpoints.description import DESCRIPTION_NAME, Description, describe_sharded
from shardwise.checkpoints.files import is_file
from shardwise.checkpoints.folder import ModelFolder, read_companions
from shardwise.checkpoints.views import Tensors
from shardwise.compat.anatomy import Anatomy
from shardwise.errors import ConfigError, NotFoundError
from shardwise.text import has_tokenizer


def open_checkpoint(anatomy: Anatomy, checkpoint: Any, base_dir: str) -> tuple[Tensors, Path]:
    """Its tensors and its folder. `checkpoint` is a description, the path of one, a folder or a hub name."""
    replaced = anatomy.parameters()
    for name, parameter in anatomy.model.named_parameters():
        if name not in replaced and parameter.is_meta:
            raise ConfigError(f"checkpoint= fills the model's body, and {name} would stay empty; use from_pretrained")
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
            return folder.tensors(anatomy.family, anatomy.spec), folder.companions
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
    if getattr(model, "generation_config", None) is not None:
        companions["generation_config.json"] = model.generation_config.to_json_string().encode()
    return companions | {DESCRIPTION_NAME: describe_sharded(save_path)}
