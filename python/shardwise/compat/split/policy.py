"""A layout from `injection_policy`, which names the linear layers that end each attention and each MLP."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from shardwise.compat.split.blocks import BlockError, cut_block, find_blocks
from shardwise.compat.split.layout import Layout
from shardwise.errors import ConfigError

_USUAL_OUTPUT = re.compile(
    r"(^|\.)(o|wo|o_proj|out_proj|out_lin|c_proj|down_proj|fc2|fc_out|lin2|ffn_output|dense_4h_to_h)$"
    r"|(output|attention|attn)\.dense$"
)


def named_outputs(policy: Mapping[Any, Any]) -> dict[Any, tuple[str, ...]]:
    """By layer class. DeepSpeed's policy classes choose kernels, and say nothing of where to cut."""
    listed = {kind: value if isinstance(value, tuple | list) else [value] for kind, value in policy.items()}
    named = {kind: tuple(name for name in names if isinstance(name, str)) for kind, names in listed.items()}
    return {kind: names for kind, names in named.items() if names}


def _matrices(layer: torch.nn.Module, path: str = "") -> list[str]:
    return [
        name
        for name, module in layer.named_modules(prefix=path)
        if getattr(getattr(module, "weight", None), "ndim", 0) == 2
        and not isinstance(module, torch.nn.Embedding)
        and "norm" not in type(module).__name__.lower()
    ]


def cannot_be_honoured(reason: object) -> ConfigError:
    return ConfigError(
        f"injection_policy cannot be honoured: {reason}. Name only the last linear layer of each attention and MLP, "
        "and leave out a block that cannot be cut, which then stays whole"
    )


def policy_layout(model: torch.nn.Module, policy: Mapping[Any, tuple[str, ...]], ranks: int) -> Layout:
    layout = Layout()
    for kind, suffixes in policy.items():
        layers = {path: m for path, m in model.named_modules() if isinstance(kind, type) and isinstance(m, kind)}
        if not layers:
            raise ConfigError(
                f"injection_policy has the key {kind!r}, which is no class in this model; {advice(model)}"
            )
        unused = set(suffixes)
        for path, layer in layers.items():
            matrices = _matrices(layer, path)
            outputs = [name for name in matrices if f".{name}".endswith(suffixes)]
            unused -= {suffix for suffix in suffixes for name in outputs if f".{name}".endswith(suffix)}
            try:
                for block in find_blocks(outputs, matrices):
                    layout.add(cut_block(model, block, ranks))
            except BlockError as error:
                raise cannot_be_honoured(error) from None
        if unused:
            raise ConfigError(
                f"injection_policy names {min(unused)!r}, which is no linear layer of {kind.__name__}; {advice(model)}"
            )
    return layout


def advice(model: torch.nn.Module) -> str:
    """How to write a policy, with this model's own names where they look familiar."""
    linears: dict[type, dict[str, None]] = {}
    stacked: set[torch.nn.Module] = set()
    for stack in model.modules():
        if isinstance(stack, torch.nn.ModuleList) and stack not in stacked:
            stacked.update(stack.modules())
            for layer in stack:
                names = (re.sub(r"^.*\b\d+\.(?=.*\.)", "", name) for name in _matrices(layer) if name)
                linears.setdefault(type(layer), {}).update(dict.fromkeys(names))
    rule = "a policy maps each layer class to the linear layers that end its attention and its MLP"
    guess = {kind: found for kind, names in linears.items() if (found := tuple(filter(_USUAL_OUTPUT.search, names)))}
    if not guess:
        known = "".join(f". {kind.__name__} has {', '.join(names)}" for kind, names in linears.items() if names)
        return f"{rule}, as in injection_policy={{MyLayer: ('attention.out_proj', 'mlp.down_proj')}}{known}"
    imports = "".join(f"    from {kind.__module__} import {kind.__name__}\n" for kind in guess)
    entries = ", ".join(f"{kind.__name__}: {names!r}" for kind, names in guess.items())
    return f"{rule}. For this model, try:\n{imports}    init_inference(model, ..., injection_policy={{{entries}}})"
