"""Whether a model folder can take images, and with which tower."""

import math

from shardwise import _core
from shardwise.checkpoints.adapter import Adapter
from shardwise.checkpoints.adapter_config import AdapterConfig
from shardwise.checkpoints.companions import PROCESSOR_FILES
from shardwise.checkpoints.folder import ModelFolder
from shardwise.checkpoints.repository import Repository, Token
from shardwise.checkpoints.unmerged import Lora
from shardwise.errors import Error, UnsupportedError
from shardwise.families.family import Family
from shardwise.vision.kinds import KINDS, Kind
from shardwise.vision.reader import MERGE_ADVICE, Setting, TowerVision
from shardwise.vision.reading import Vision
from shardwise.vision.tower import skeleton
from shardwise.vision.weights import TowerWeights, in_tower


def may_take_images(folder: ModelFolder) -> bool:
    """Without importing transformers."""
    return str(folder.config_fields().get("model_type")) in KINDS


def _kind(folder: ModelFolder) -> Kind:
    fields = folder.config_fields()
    if not may_take_images(folder):
        raise UnsupportedError(f"shardwise runs only the text of {fields.get('model_type')} models; send no images")
    config = folder.whole_config()
    if config.vision_config is None:
        raise UnsupportedError("this model's config has no vision tower; send no images")
    return KINDS[config.model_type](config)


def _changes_tower(adapter: Adapter, kind: Kind) -> bool:
    return bool(in_tower(adapter._left | adapter.replacements, kind.modules))


def _read_adapter(repository: Repository) -> Adapter:
    return Adapter(repository, AdapterConfig(repository.path / _core.ADAPTER_CONFIG_NAME))


def _weights(folder: ModelFolder, kind: Kind) -> TowerWeights:
    if folder.adapter and _changes_tower(folder.adapter, kind):
        raise UnsupportedError(f"the adapter changes the vision tower, and so takes no images; {MERGE_ADVICE}")
    weights = TowerWeights(folder.tower_tensors(), kind.modules)
    if not weights.tensors:
        advice = "shard or save the original model again" if folder.is_sharded else "load the whole model"
        raise UnsupportedError(f"this model's folder holds no vision tower; {advice}")
    if not folder.companion_files().keys() & PROCESSOR_FILES:
        raise UnsupportedError(f"this model's folder has no {PROCESSOR_FILES[0]}; add the image processor's files")
    return weights


def tower_companions(folder: ModelFolder) -> dict[str, bytes]:
    """For a pre-sharded copy. There are none if the model takes no images."""
    try:
        return _weights(folder, _kind(folder)).companion()
    except UnsupportedError:
        return {}


def tower_parameters(folder: ModelFolder) -> int:
    return sum(tensor.numel() for tensor in skeleton(_kind(folder)).state_dict().values())


def _room_for(weights: TowerWeights, devices: _core.DeviceOptions, *, is_loaded: bool) -> _core.Neighbour:
    values = sum(math.prod(tensor.shape) for tensor in weights.tensors.values())
    held = values * (4 if devices.dtype == _core.DType.float32 else 2)
    return _core.Neighbour(bytes=held + held // 2, coming=held // 2 + (0 if is_loaded else held))  # With activations.


def open_vision(
    folder: ModelFolder,
    family: Family,
    spec: _core.ModelSpec,
    options: _core.EngineOptions,
    images: bool | None,
    lora: Lora = None,
    token: Token = None,
) -> Vision:
    """Gives `spec` what the engine needs for images. Unless `images` is true, nothing here keeps text from running."""
    if images is False:
        return Vision(
            "this model was loaded to take no images; leave it out, or load without images=False or --no-images"
        )
    try:
        kind = _kind(folder)
        weights, spec.images = _weights(folder, kind), kind.image_spec(spec)
    except Error as error:
        if images:
            raise
        return Vision(str(error))
    adapters = {
        name: _read_adapter(Repository(path, None, None, token, first=[])) for name, path in (lora or {}).items()
    }
    files = folder.companion_files()
    setting = Setting(
        kind=kind,
        family=family,
        vocabulary=spec.vocabulary,
        files={name: files[name] for name in ("config.json", *PROCESSOR_FILES) if name in files},
        options=options,
        tower_adapters={n: name for n, name in enumerate(adapters) if _changes_tower(adapters[name], kind)},
    )
    vision = TowerVision(setting, weights)
    if options.led and options.devices.first_rank > 0:
        return vision
    if images:
        vision.load()
    if options.devices.offload or options.devices.memory:  # Then no room is left to chance.
        options.neighbour = _room_for(weights, options.devices, is_loaded=bool(images))
    return vision
