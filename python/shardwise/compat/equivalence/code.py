"""Finds the functions that a model's classes run, and whether each is still the one that its library defines.

A fresh model shares every patch to a class or a module with the live one, so no comparison of the two shows those.
"""

import functools
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import transformers

_LIBRARIES = ("torch", "transformers", "kernels")
_AROUND_FORWARD = ("__call__", "_call_impl", "__getattr__", "__getattribute__")


def _layers(value: Any) -> Iterator[Any]:
    """A function and what it decorates, outermost first."""
    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    while callable(value):
        yield value
        value = getattr(value, "__dict__", {}).get("__wrapped__")


def _package(value: Any) -> str:
    """functools.wraps copies a function's `__module__`, but neither its globals nor its file."""
    if isinstance(value, functools.partial):
        return ""
    if not isinstance(value, types.FunctionType):
        return str((value if isinstance(value, type) else type(value)).__module__).partition(".")[0]
    file, home = value.__code__.co_filename, value.__globals__
    is_at_home = file.rpartition(os.sep)[2] == str(home.get("__file__")).rpartition(os.sep)[2]
    return str(home.get("__name__")).partition(".")[0] if is_at_home or file.startswith("<frozen") else ""


def is_stock(value: Any) -> bool:
    """Whether it comes from PyTorch, transformers or Python itself, with all of its decorators."""
    return all(package in _LIBRARIES or package in sys.stdlib_module_names for package in map(_package, _layers(value)))


def is_same_method(ours: Any, stock: Any) -> bool:
    """transformers decorates an inherited method anew in some subclasses."""
    return callable(ours) and is_stock(ours) and list(_layers(ours))[-1:] == list(_layers(stock))[-1:]


def is_transformers_hook(hook: Any) -> bool:
    """Those only record outputs. PyTorch's own, such as pruning, change a weight."""
    return isinstance(hook, types.FunctionType) and _package(hook) == "transformers"


def _names_in(code: types.CodeType) -> set[str]:
    """Strings count, since getattr takes them."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return names


def names_in_own_code(kind: type, functions: list[Any]) -> set[str]:
    """All that is named by those of `functions` that are the caller's, and by the caller's functions that they name."""
    names: set[str] = set()
    waiting = list(functions)
    while waiting:
        for layer in _layers(waiting.pop()):
            if isinstance(layer, types.FunctionType) and _package(layer) not in _LIBRARIES:
                new = _names_in(layer.__code__) - names
                names |= new
                waiting += [vars(base)[name] for name in new for base in kind.__mro__ if name in vars(base)]
                beside = (layer.__globals__.get(name) for name in new)
                waiting += [f for f in beside if getattr(f, "__globals__", None) is layer.__globals__]
    return names


def _registries(config: Any) -> Iterator[tuple[str, Mapping[str, Any], str | None]]:
    """Where transformers looks up the functions that a config selects by name."""
    attention = config._attn_implementation
    yield "attention", transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, attention
    yield "mask", transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, attention
    if experts := getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None):
        yield "experts", experts, getattr(config, "_experts_implementation", None)
    for name in ("dynamic", "longrope"):  # These run again when a sequence grows long.
        yield "rotary", transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS, name


def registered_function(config: Any) -> str | None:
    for kind, registry, name in _registries(config):
        if name and not is_stock(registry.get(name)):
            return f"the {kind} function {name!r} is not transformers' own"
    return None


def _shared_helpers() -> Iterator[tuple[Any, str]]:
    """What builds masks and fills the cache. Models reach it through other files and through their arguments."""
    masks, caches = transformers.masking_utils, transformers.cache_utils
    yield from (
        (masks, name) for name, value in vars(masks).items() if callable(value) and re.search("mask|overlay", name)
    )
    for name in ("DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer"):
        yield getattr(caches, name), "update"


class StockCode:
    """What `forward` reaches in each of these classes: their methods, and the globals that those name."""

    def __init__(self, classes: list[type], config: Any) -> None:
        self.names = {"forward", *_AROUND_FORWARD}  # Of every attribute that this code may read.
        self._bindings: dict[tuple[Any, str], Any] = {}
        self._scanned: set[tuple[type, Any]] = set()
        for kind in classes:
            for name in _AROUND_FORWARD:
                self._bind(kind, name)
            self._scan(kind, self._bind(kind, "forward"))
        for holder, name in _shared_helpers():
            self._bind(holder, name)
        # They have done their work, so a later patch, such as torch.compile's, is harmless.
        self._constructors = [(kind, "__init__") for kind in classes if kind.__module__.startswith("transformers.")]
        self._holders, self._keys = zip(*self._bindings, strict=True)
        self._values = list(self._bindings.values())
        self._entries = [(registry, name, registry.get(name)) for _, registry, name in _registries(config) if name]

    def _bind(self, holder: Any, name: str) -> Any:
        return self._bindings.setdefault((holder, name), getattr(holder, name))

    def _scan(self, kind: type, value: Any, file: str | None = None) -> None:
        """Calls are followed within the file of `forward`. Beyond it, only the function that is called is checked."""
        *_, function = None, *_layers(value)
        if not isinstance(function, types.FunctionType) or (kind, function) in self._scanned:
            return
        if file not in (None, function.__code__.co_filename) or not is_stock(function):
            return
        self._scanned.add((kind, function))
        names = _names_in(function.__code__)
        self.names |= names
        reached = [self._bind(kind, name) for name in sorted(names) if hasattr(kind, name)]
        modules = [sys.modules[function.__globals__["__name__"]]]
        for module in modules:  # The list grows, as from torch to torch.nn to torch.nn.functional.
            for name in sorted(names & vars(module).keys()):
                found = vars(module)[name]
                if callable(found):
                    reached.append(self._bind(module, name))
                elif isinstance(found, types.ModuleType) and found not in modules:
                    modules += [found] if found.__name__.partition(".")[0] in _LIBRARIES else []
        for found in reached:
            self._scan(kind, found, function.__code__.co_filename)

    def first_patch(self) -> str | None:
        """Of those that were there from the start."""
        patched = (place for place in (*self._bindings, *self._constructors) if not is_stock(getattr(*place)))
        return next((f"{holder.__name__}.{name} is patched" for holder, name in patched), None)

    def later_patch(self) -> str | None:
        """Cheap enough for every call."""
        if list(map(getattr, self._holders, self._keys)) != self._values:
            holder, name = next(place for place, value in self._bindings.items() if getattr(*place) != value)
            return f"{holder.__name__}.{name} was patched"
        replaced = (name for registry, name, value in self._entries if registry.get(name) is not value)
        return next((f"the function registered as {name!r} was replaced" for name in replaced), None)
