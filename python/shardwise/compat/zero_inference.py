"""DeepSpeed's `initialize`, for scripts that only run a model under ZeRO stage 3."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from shardwise import comm
from shardwise.compat.config import Offload, read_config
from shardwise.compat.engine import InferenceEngine
from shardwise.compat.inference import require_fresh, wrap
from shardwise.compat.live import require_weights
from shardwise.compat.replicas import copy_from_rank
from shardwise.compat.runner import Runner
from shardwise.compat.zero_config import inference_fields, refuse_training
from shardwise.errors import ConfigError, UnsupportedError


class DeepSpeedEngine(InferenceEngine):
    """What `initialize` returns first."""

    def __init__(self, module: torch.nn.Module, runner: Runner | None) -> None:
        super().__init__(module, runner)
        self.local_rank, self.global_rank = comm.get_local_rank(), comm.get_rank()
        self.world_size = comm.get_world_size()

    @property
    def device(self) -> torch.device:
        """A plain PyTorch module has none of its own."""
        return self._runner.device if self._runner else next(self.module.parameters()).device

    def backward(self, *_: Any, **__: Any) -> NoReturn:
        refuse_training("backward")

    def step(self, *_: Any, **__: Any) -> NoReturn:
        refuse_training("step")

    def save_checkpoint(self, *_: Any, **__: Any) -> NoReturn:
        refuse_training("save_checkpoint")

    def load_checkpoint(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            "load_checkpoint is not supported; convert the checkpoint with the zero_to_fp32.py in its folder, "
            "and load the weights before initialize"
        )


def _set_kv_cache_offload(enabled: bool, *_: Any, **__: Any) -> None:
    """DeepSpeedExamples calls this method, which only a fork of transformers has."""
    if enabled:
        warnings.warn(
            "set_kv_cache_offload has no effect: the cache stays on the device; for room, use smaller batches",
            stacklevel=2,
        )


def _generate_alone(generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """No rank needs another's weights, so none waits for another's tokens."""
    return generate(*args, **kwargs | ({"synced_gpus": False} if kwargs.get("synced_gpus") else {}))


def _only_config(*given: Any) -> Any:
    configs = [config for config in given if config is not None]
    if not configs or any(config != configs[0] for config in configs):
        raise ConfigError(
            f"initialize got {len(configs)} configs; give one, as config, config_params or args.deepspeed_config"
        )
    return configs[0]


def initialize(
    args: Any = None,
    model: Any = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, None, None, None]:
    """Changes `model` in place, as init_inference does. The Nones are the optimizer, loader and scheduler.

    Each process runs the whole model on its own inputs, and keeps in host memory what its GPU has no room for.
    """
    for name, value in {"optimizer": optimizer, "training_data": training_data, "lr_scheduler": lr_scheduler}.items():
        if value is not None:
            refuse_training(f"initialize's {name}")
    for name, value in {"mpu": mpu, "mesh_param": mesh_param}.items():
        if value is not None:
            raise UnsupportedError(
                f"{name} is not supported; to split a model, use init_inference with tensor_parallel"
            )
    fields = inference_fields(_only_config(config, config_params, getattr(args, "deepspeed_config", None)))
    settings = read_config(fields, {})
    # Without offload_param, a script still counts on ZeRO to run a model that is too large for one GPU.
    offload = settings.offload if settings.offloads else Offload.IF_TOO_LARGE
    settings = dataclasses.replace(settings, offload=offload, quantize_key="weight_quantization")
    require_fresh(model)
    require_weights(model, "load the weights with from_pretrained")

    comm.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    copy_from_rank(0, [*model.parameters(), *_saved_buffers(model)])
    runner = wrap(model.eval(), settings)
    if runner is None:
        model.requires_grad_(False)  # Or a training loop would run, with no gradient shared between the ranks.
        if hasattr(model, "generate"):
            model.generate = functools.update_wrapper(
                functools.partial(_generate_alone, model.generate), model.generate
            )
    model.set_kv_cache_offload = _set_kv_cache_offload
    return DeepSpeedEngine(model, runner), None, None, None


def _saved_buffers(model: torch.nn.Module) -> list[torch.Tensor]:
    """The others are computed, and may have grown with one rank's inputs."""
    saved = model.state_dict(keep_vars=True)
    return [buffer for name, buffer in model.named_buffers() if name in saved]
