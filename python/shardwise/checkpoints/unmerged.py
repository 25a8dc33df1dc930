"""LoRA adapters that stay apart from the weights, so that each request may choose one."""

import os
from collections.abc import Mapping
from typing import Any

from shardwise import _core
from shardwise._util import arguments
from shardwise.checkpoints.adapter import Adapter, Factors
from shardwise.checkpoints.adapter_config import AdapterConfig
from shardwise.checkpoints.repository import Repository, Token
from shardwise.checkpoints.views import Tensors, whole_tensors
from shardwise.errors import CheckpointError, ConfigError, NotFoundError
from shardwise.families.family import Family

Lora = Mapping[str, str | os.PathLike[str]] | None

_LOAD_MERGED = "to merge it into the weights instead, load the adapter itself as the model"


def check_lora(lora: Any) -> None:
    if lora is not None and not isinstance(lora, Mapping):
        raise arguments.wrong_type("lora", lora, 'names and adapters, as in {"sql": "path/to/adapter"}')
    for name, source in (lora or {}).items():
        if not arguments.text("an adapter's name", name):
            raise ConfigError(f"the adapter {source} has an empty name; give it one")
        if not isinstance(source, str | os.PathLike):
            raise arguments.wrong_type(f"lora[{name!r}]", source, "a hub name or a folder")


def _read_factors(
    name: str, source: str | os.PathLike[str], family: Family, spec: _core.ModelSpec, token: Token
) -> dict[str, Factors]:
    repository = Repository(source, None, None, token, first=[])
    if not repository.has(_core.ADAPTER_CONFIG_NAME):
        raise NotFoundError(
            f"the adapter {name}, {repository.name}, has no {_core.ADAPTER_CONFIG_NAME}; give a folder that PEFT's "
            "save_pretrained wrote"
        )
    adapter = Adapter(repository, AdapterConfig(repository.path / _core.ADAPTER_CONFIG_NAME))
    factors = adapter.factors(family, spec)
    for tensor in adapter.replacements.values():
        if not family.is_in_tower(tensor.name):
            raise ConfigError(
                f"the adapter {name} replaces {tensor.name}, and an adapter that requests choose can hold only "
                f"low-rank factors; {_LOAD_MERGED}"
            )
    return factors


class UnmergedAdapters:
    """The engine says which modules it adapts, by asking for their factors."""

    def __init__(self, lora: Lora, family: Family, spec: _core.ModelSpec, token: Token) -> None:
        found = {name: _read_factors(name, source, family, spec, token) for name, source in (lora or {}).items()}
        self.specs = [
            _core.AdapterSpec(name, {_module(canonical): each.spec for canonical, each in factors.items()})
            for name, factors in found.items()
        ]
        self.tensors: Tensors = {}
        sizes = self.added_to(spec).adapter_tensors()
        for number, (name, factors) in enumerate(found.items()):
            for canonical, each in factors.items():
                stem = f"adapters.{number}.{_module(canonical)}"
                views = {f"{stem}.lora_a": each.right, f"{stem}.lora_b": each.left}
                if not canonical.endswith(".weight") or not views.keys() <= sizes.keys():
                    raise ConfigError(
                        f"the adapter {name} changes {each.left.tensor.name}, which an adapter that requests choose "
                        f"cannot; {_LOAD_MERGED}"
                    )
                if any(view.size != sizes[tensor] for tensor, view in views.items()):
                    raise CheckpointError(
                        f"the adapter {name} has factors of shapes {list(each.left.tensor.shape)} and "
                        f"{list(each.right.tensor.shape)} for {each.left.tensor.name}, which do not fit this model; "
                        "use the base model that it was trained on"
                    )
                self.tensors |= whole_tensors(views)

    def added_to(self, spec: _core.ModelSpec) -> _core.ModelSpec:
        """A copy. Whatever reads the model's own weights needs the spec without adapters."""
        adapted = spec.copy()
        adapted.adapters = self.specs
        return adapted


def _module(canonical: str) -> str:
    return canonical.rpartition(".")[0]
