"""Which parts of a transformers model the engine takes over."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from shardwise import _core
from shardwise.compat.classes import generating_class
from shardwise.errors import ConfigError, UnsupportedError
from shardwise.families import describe
from shardwise.families.wrappers import WRAPPERS, text_config


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and plain attributes, without those of its children."""
    named = itertools.chain(module._parameters.items(), module._buffers.items(), vars(module).items())
    return iter([(name, value) for name, value in named if isinstance(value, torch.Tensor)])


class Anatomy:
    """The engine runs the body, and the head of a causal language model. Any other head stays in PyTorch."""

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, transformers.PreTrainedModel):
            raise UnsupportedError(
                f"{type(model).__name__} is no transformers model, so the engine cannot run it; "
                "pass the transformers model inside it, with any adapters merged"
            )
        if getattr(model, "hf_quantizer", None) is not None and getattr(model, "is_quantized", False):
            raise ConfigError(
                "transformers has loaded the model with its quantization_config; for the engine, build it under "
                "OnDevice(dtype, device='meta') and pass checkpoint=, or use shardwise.load"
            )
        self.model = model
        self.family, spec = describe(text_config(model.config))
        self.spec: _core.ModelSpec = spec
        self.bare_names = self.family.bare_names()
        self.embedding = model.get_input_embeddings()
        self.body = next(module for module in model.modules() if any(c is self.embedding for c in module.children()))
        if not spec.causal:
            self.body = model.base_model
        self.is_causal = spec.causal and isinstance(model, generating_class(model.config) or ())
        self.is_wrapper = model.config.model_type in WRAPPERS
        if self.is_wrapper and not self.is_causal:
            raise UnsupportedError(
                f"the engine takes a model with a vision tower only as a {generating_class(model.config).__name__}; "
                "pass that, or the text model inside it"
            )
        self.entry = model if self.is_causal else self.body  # The outermost module whose forward is the engine's.
        if not self.is_causal:
            spec.tied_head, spec.head_bias = True, False  # No head to load.

    def modules(self) -> dict[str, torch.nn.Module]:
        """Those that the engine replaces, by their names in the model."""
        replaced = set(self.body.modules())
        for name, module in self.model.named_modules() if self.is_wrapper else ():
            replaced |= {module} if self.family.is_in_tower(name) else set()  # Their memory is freed too.
        if self.is_causal:
            replaced |= {*self.around(self.body), *self.model.get_output_embeddings().modules()}
        if (pooler := getattr(self.body, "pooler", None)) is not None:
            replaced -= set(pooler.modules())
        return {name: module for name, module in self.model.named_modules(remove_duplicate=False) if module in replaced}

    def around(self, inner: torch.nn.Module) -> list[torch.nn.Module]:
        """The modules from the model down to `inner`."""
        names = next(name for name, module in self.model.named_modules() if module is inner).split(".")
        return list(dict.fromkeys(self.model.get_submodule(".".join(names[:end])) for end in range(len(names) + 1)))

    def keeps_additions(self, module: torch.nn.Module) -> bool:
        """A subclass of a causal model may add to it, as for a value head. Such parts stay in PyTorch."""
        return self.is_causal and module is self.model

    def parameters(self) -> dict[str, torch.Tensor]:
        """A shared one is there under each of its names. Buffers that are trained in some other way count."""
        return {
            f"{prefix}.{name}".lstrip("."): parameter
            for prefix, module in self.modules().items()
            for name, parameter in (*module._parameters.items(), *module._buffers.items())
            if parameter is not None and not self.keeps_additions(module)
            if name in module._parameters or name in self.bare_names
        }

    def weight(self, name: str) -> torch.Tensor:
        owner, _, attribute = name.rpartition(".")
        return getattr(self.model.get_submodule(owner), attribute)

    def other_parameters(self) -> list[str]:
        """The names of those that stay in PyTorch."""
        replaced = self.parameters()
        return [name for name, _ in self.model.named_parameters(remove_duplicate=False) if name not in replaced]


def check_policy(model: torch.nn.Module, policy: Mapping[Any, Any]) -> None:
    """The engine knows where to cut, but a name that matches nothing is still a mistake."""
    names = [name for name, _ in model.named_modules()]
    for value in policy.values():
        for suffix in value if isinstance(value, tuple | list) else [value]:
            if isinstance(suffix, str) and not any(name.endswith(suffix) for name in names):
                raise ConfigError(
                    f"injection_policy names {suffix!r}, and no module's name ends so; correct or omit it"
                )


def refuse_expert_layers(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).__module__.startswith("deepspeed.moe"):
            raise UnsupportedError(f"{name} is one of DeepSpeed's own MoE layers; stay on DeepSpeed for this model")
