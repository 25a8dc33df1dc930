"""Makes the ranks of a split model act as one."""

import hashlib
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import transformers

from shardwise.compat import agreement
from shardwise.compat.split.group import Group
from shardwise.compat.split.layers import mix_in
from shardwise.errors import InputError, UnsupportedError


def _feed(digest: Any, value: Any) -> None:
    """Other objects, such as a cache or a streamer, rightly differ between ranks."""
    if isinstance(value, torch.Tensor):
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(
            value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        )
    elif isinstance(value, tuple | list):
        for item in value:
            _feed(digest, item)
    elif isinstance(value, int | float | str):
        digest.update(f"{value!r},".encode())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _check_call(model: Any, method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    digest = hashlib.sha256()
    _feed(digest, args)
    for name in sorted(kwargs):
        _feed(digest, kwargs[name])
    if rank := model._group.first_dissenter(method, digest.digest()):
        raise InputError(f"ranks 0 and {rank} gave {method} different arguments; every rank must give the same")
    if kwargs.get("output_attentions") or getattr(getattr(model, "config", None), "output_attentions", False):
        raise UnsupportedError("output_attentions is not supported, since a rank has only some of the heads; omit it")


def _before_forward(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    _check_call(model, "forward", args, kwargs)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "a split model cannot be saved, copied or resized, as a rank holds only its share; do that beforehand"
    )


class SplitModel:
    _group: Group

    save_pretrained = __reduce_ex__ = resize_token_embeddings = _refuse


class _GeneratingSplitModel(SplitModel):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        _check_call(self, "generate", args, kwargs)
        with agreement.rank_0_randomness(self._group):
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)  # type: ignore[misc]
        return agreement.AgreedCriteria(self._group, criteria)

    def _get_static_cache_init_shape(self) -> None:
        """The config counts the heads of all ranks, so the cache must take its shape from the first keys."""


def keep_in_step(model: torch.nn.Module, group: Group) -> None:
    for module in model.modules():
        generates = isinstance(module, transformers.GenerationMixin)
        if generates or module is model:
            mix_in(module, _GeneratingSplitModel if generates else SplitModel)
            module._group = group
            module.register_forward_pre_hook(_before_forward, with_kwargs=True)
    agreement.align_device_generator(group)
