"""init_inference's `checkpoint` and `save_mp_checkpoint_path`."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise._util import arguments
from shardwise.checkpoints.companions import HEAD_NAME, SETTINGS_NAME, read_companions
from shardwise.checkpoints.description import DESCRIPTION_NAME, Description, describe_sharded
from shardwise.checkpoints.files import is_file
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.views import Tensors
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.filling import filled_names
from shardwise.compat.heads import Head, own_weights, read_head
from shardwise.errors import CheckpointError, Error, NotFoundError
from shardwise.families import describe
from shardwise.text import has_tokenizer


@dataclass(frozen=True)
class Checkpoint:
    tensors: Tensors
    head: Head  # The values of the model's other weights.
    folder: Path  # Of its tokenizer.
    companions: Callable[[], dict[str, bytes]]


def _require_same_config(anatomy: Anatomy, folder: ModelFolder) -> None:
    """A config that came from these files differs only where the caller has edited it, as for a longer context."""
    origin = origin_of(anatomy.model)
    if anatomy.model.config.name_or_path == folder.name or (origin and origin.resolve() == folder.path.resolve()):
        return
    try:
        theirs = describe(folder.config())[1]
    except Error:  # The folder need not have a config.
        return
    ours = anatomy.spec
    theirs.tied_head, theirs.head_bias, theirs.context = ours.tied_head, ours.head_bias, ours.context
    if field := ours.first_difference(theirs):
        raise CheckpointError(
            f"the model and {folder.name}'s config.json differ in {field}; "
            f"build the model from AutoConfig.from_pretrained({folder.name!r}), and make any edits to that config"
        )


def _locate(checkpoint: Any, base_dir: str) -> ModelFolder | Description:
    if not isinstance(checkpoint, Mapping | str | os.PathLike):
        raise arguments.wrong_type("checkpoint", checkpoint, "a folder, a hub name, or a description or its path")
    if not isinstance(checkpoint, Mapping):
        checkpoint = Path(checkpoint)
        if checkpoint.name == _core.MANIFEST_NAME:
            checkpoint = checkpoint.parent
        if not is_file(checkpoint):
            if checkpoint.suffix == ".json":
                raise NotFoundError(f"checkpoint={str(checkpoint)!r} is not there; correct the path")
            return ModelFolder(checkpoint)
        if checkpoint.suffix in (".safetensors", ".bin", ".pt", ".pth"):
            checkpoint = {"type": "ds_model", "checkpoints": [checkpoint.absolute()]}
    description = Description(checkpoint, base_dir)
    return ModelFolder(folder) if (folder := description.unlisted_folder()) else description


def open_checkpoint(
    anatomy: Anatomy,
    checkpoint: Any,
    base_dir: str,
    *,
    reads_towers: bool,
    before_reading: Callable[[ModelFolder], None] | None = None,
) -> Checkpoint:
    """`checkpoint` is a description, the path of one, a folder or a hub name. The model's weights stay.

    `before_reading` is called with a folder before its weights are read, once the spec has their formats.
    """
    source = _locate(checkpoint, base_dir)
    if isinstance(source, ModelFolder):
        source.estimate_formats(anatomy.family, anatomy.spec)
        if before_reading:
            before_reading(source)
        tensors = source.tensors(anatomy.family, anatomy.spec)
    else:
        tensors = source.tensors(anatomy.family, anatomy.spec, anatomy.model.config.to_dict())
    anatomy.spec.tied_head |= not anatomy.is_causal  # The engine then has no use for the checkpoint's head.
    if isinstance(source, ModelFolder):
        _require_same_config(anatomy, source)
    if anatomy.embedding.weight.is_meta and not anatomy.is_causal:
        anatomy.model.tie_weights()  # accelerate's init_empty_weights loses the ties.
    head: Head = {}
    own = own_weights(anatomy.model, filled_names(anatomy))
    if own := {names: t for names, t in own.items() if reads_towers or not anatomy.family.is_in_tower(names[0])}:
        stored = source.stored_tensors() if isinstance(source, ModelFolder) else source.stored
        head = read_head(anatomy, own, tensors, stored)
    if isinstance(source, ModelFolder):
        return Checkpoint(tensors, head, source.companions, source.companion_files)
    return Checkpoint(tensors, head, source.folder(), lambda: read_companions(source.folder()))


def origin_of(model: Any) -> Path | None:
    """Where the model's own files lie, if that is known without the network."""
    from huggingface_hub import try_to_load_from_cache

    name = model.config.name_or_path
    if name and is_file(Path(name, "config.json")):
        return Path(name)
    with contextlib.suppress(ValueError):  # It is no hub name.
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached).parent
    return None


def companions_of(model: Any, checkpoint: Checkpoint | None, save_path: str, head: bytes | None) -> dict[str, bytes]:
    """The live model's config and head, the tokenizer that its files came with, and a description for `checkpoint=`."""
    theirs = checkpoint.companions() if checkpoint else {}
    companions: dict[str, bytes] = {}
    if checkpoint and has_tokenizer(checkpoint.folder):
        companions = dict(theirs)
    elif (origin := origin_of(model)) and has_tokenizer(origin):
        companions = read_companions(origin)
    companions.pop(HEAD_NAME, None)
    companions["config.json"] = model.config.to_json_string(use_diff=True).encode()
    if (settings := getattr(model, "generation_config", None)) is not None:
        # A model that was built from a config alone lacks what the checkpoint's file says, such as more end tokens.
        is_bare = settings == type(settings).from_model_config(model.config)
        companions[SETTINGS_NAME] = (is_bare and theirs.get(SETTINGS_NAME)) or settings.to_json_string().encode()
    return companions | {DESCRIPTION_NAME: describe_sharded(save_path)} | ({} if head is None else {HEAD_NAME: head})
