"""Refuses changes to the parts of a model that the engine has replaced, since they could no longer count.

A change to a module or a tensor raises where it is made, and so costs a forward pass nothing. Only what cannot be
trapped is looked at on each call: the config, patches to classes, hooks for all modules, and weights that the caller
still holds.
"""

import contextlib
import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from shardwise.compat.anatomy import Anatomy, own_tensors
from shardwise.compat.equivalence.code import StockCode, is_transformers_hook, registered_function
from shardwise.compat.equivalence.structure import can_matter, drops_out, has_global_hooks
from shardwise.errors import ConfigError, UnsupportedError
from shardwise.families import describe
from shardwise.families.wrappers import text_config

_CONTAINERS = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_DESCRIBING = frozenset(
    """
    __dir__ __format__ __hash__ __len__ __repr__ data_ptr dim element_size get_device is_complex is_contiguous
    is_floating_point ndimension nelement new_empty new_full new_ones new_tensor new_zeros numel requires_grad_ size
    """.split()  # noqa: SIM905
)
_ABSENT = object()


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} is not supported once the engine holds the model's weights; do it before init_inference"
    )


class _Placeholder(torch.nn.Parameter):  # type: ignore[misc]
    """Stands where a weight was. It tells its device and its type, and has no values to read or to change."""

    path: str

    @classmethod
    def of(cls, empty: torch.Tensor, path: str, *, requires_grad: bool = False) -> "_Placeholder":
        placeholder = cls(empty, requires_grad=requires_grad)
        placeholder.path = path
        return placeholder

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        field = getattr(getattr(function, "__self__", None), "__name__", "")
        if name == "detach" or (name, field) == ("__get__", "data"):
            return cls.of(args[0].new_empty(0), args[0].path)
        is_template = name in ("to", "type_as") and not isinstance(args[0], cls)
        if name in _DESCRIBING or name == "__get__" or field in ("requires_grad", "grad") or is_template:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs)
            if name != "__get__" or not isinstance(result, torch.Tensor):  # A view, such as T, could be written.
                return result
        path = next((value.path for value in (*args, *kwargs.values()) if isinstance(value, cls)), "a weight")
        _refuse(f"reading or changing {path}")

    def __repr__(self) -> str:
        return f"<{self.path}, held by the engine>"


class _SealedDict(OrderedDict[Any, Any]):
    """A module's children, tensors or hooks."""

    def __init__(self, content: Mapping[Any, Any], what: str, admits: Callable[[Any, Any], bool]) -> None:
        self._what, self._admits = what, admits
        for key, value in content.items():
            super().__setitem__(key, value)

    def _check(self, key: Any, value: Any) -> None:
        if self.get(key, _ABSENT) is not value and not self._admits(key, value):
            _refuse(self._what.replace("{}", str(key)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check(key, value)
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        self._check(key, _ABSENT)
        super().__delitem__(key)

    def pop(self, key: Any, *default: Any) -> Any:
        self._check(key, _ABSENT)
        return super().pop(key, *default)

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def copy(self) -> Any:
        return OrderedDict(self)


class Watch:
    """What each call checks. It keeps no module alive."""

    def __init__(self, anatomy: Anatomy, code: StockCode) -> None:
        self.code = code
        self.dropping_out: set[str] = set()  # The modules in training mode that have dropout.
        self._config = anatomy.model.config
        self._fields = copy.deepcopy(vars(self._config))
        self._spec = describe(text_config(self._config))[1]
        # In transformers, such a head and the token table change together.
        replaced = set(anatomy.parameters().values())
        others = {name: anatomy.model.get_parameter(name) for name in anatomy.other_parameters()}
        self.tied = [name for name, parameter in others.items() if parameter in replaced]
        self._originals = {name: weakref.ref(weight) for name, weight in anatomy.parameters().items()}
        self._states: list[tuple[str, weakref.ref[torch.Tensor], object]] = []

    def note_held_weights(self, model: torch.nn.Module) -> None:
        """Those that outlive the hand-over, once they have their final type and device."""
        held = {
            f"{name}, which is tied to the token table,": weakref.ref(model.get_parameter(name)) for name in self.tied
        }
        held |= self._originals
        self._states = [(name, ref, _state(weight)) for name, ref in held.items() if (weight := ref()) is not None]

    def _config_change(self, config: Any) -> str | None:
        with contextlib.suppress(RuntimeError, ValueError):  # A field may hold an array, which has no plain `==`.
            if vars(config) == self._fields:
                return None
        try:
            family, spec = describe(text_config(config))
        except ConfigError as error:
            return f"the config was edited ({error})"
        spec.tied_head = self._spec.tied_head
        field = self._spec.first_difference(spec) or registered_function(config)
        if family.positions_follow_pad_id and config.pad_token_id != self._fields["pad_token_id"]:
            field = "pad_token_id"
        if not field:
            self._fields = copy.deepcopy(vars(config))
        return field and f"the config was edited ({field})"

    def check(self, module: Any) -> None:
        if self.dropping_out:
            raise UnsupportedError("the model is in training mode, and the engine has no dropout; call model.eval()")
        change = self.code.later_patch() or self._config_change(self._config)
        if module.config is not self._config and module.config is not self._config.get_text_config():
            change = change or self._config_change(module.config)
        if has_global_hooks():
            change = "a forward hook was registered for all modules"
        for name, ref, state in self._states:
            if not change and (weight := ref()) is not None and _state(weight) != state:
                change = f"{name} was changed"
        if change:
            raise UnsupportedError(
                f"{change} after init_inference, which the engine cannot follow; undo that, or do it beforehand"
            )


def _state(tensor: torch.Tensor) -> object:
    """A write through `.data` changes neither the address nor the version, so some values count too."""
    grid = tensor.detach()[tuple(slice(None, None, max(size // 8, 1)) for size in tensor.shape)]
    values = b"" if tensor.is_meta else grid.float().cpu().numpy().tobytes()
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version, values


@dataclass(frozen=True)
class _Seal:
    path: str
    watch: Watch
    free: frozenset[str]  # Attributes that still count, or that each call checks.

    def check(self, module: torch.nn.Module, name: str, value: Any) -> None:
        old = getattr(module, name, _ABSENT)
        if name in self.free or old is value or (isinstance(value, int | float | str) and (old == value) is True):
            return
        is_held = any(name in vars(module)[kind] for kind in _CONTAINERS) or isinstance(old, _Placeholder | _SealedDict)
        if is_held or name == "__class__" or can_matter(module, name, self.watch.code.names):
            _refuse(f"changing {self.path}.{name}")


class Sealed:
    """Comes before a module's own class. A slice of a ModuleList has that class too, and no seal."""

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if (seal := vars(self).get("_seal")) is None:
            return super().__setattr__(name, value)
        seal.check(self, name, value)
        super().__setattr__(name, value)
        (seal.watch.dropping_out.add if drops_out(self) else seal.watch.dropping_out.discard)(seal.path)
        return None

    def __delattr__(self: Any, name: str) -> None:
        if seal := vars(self).get("_seal"):
            seal.check(self, name, _ABSENT)
        super().__delattr__(name)


def _place_holders(path: str, module: torch.nn.Module) -> None:
    for name, tensor in own_tensors(module):
        holder = next(held for held in (module._parameters, module._buffers, vars(module)) if name in held)
        holder[name] = _Placeholder.of(tensor.data, f"{path}.{name}", requires_grad=tensor.requires_grad)


def seal(anatomy: Anatomy, modules: Mapping[str, torch.nn.Module], watch: Watch) -> None:
    """For `modules` whose tensors have been emptied."""
    classes: dict[type, type] = {}
    paths = {module: path or "model" for path, module in modules.items()}
    for module, path in paths.items():
        fields, is_entry = vars(module), module is anatomy.entry
        if not anatomy.keeps_additions(module):
            _place_holders(path, module)
        replaced = frozenset(name for name, child in module._modules.items() if child in paths)
        for kind in _CONTAINERS:
            admits = (lambda key, _, replaced=replaced: key not in replaced) if is_entry else (lambda *_: False)
            fields[kind] = _SealedDict(fields[kind], f"changing {path}.{{}}", admits)
        for kind in () if is_entry else _HOOKS:
            fields[kind] = _SealedDict(
                fields[kind], f"a hook on {path}", lambda _, hook: hook is _ABSENT or is_transformers_hook(hook)
            )
        if not isinstance(module, Sealed):
            given = type(module)
            if given not in classes:
                classes[given] = type(given.__name__, (Sealed, given), {"__module__": given.__module__})
            module.__class__ = classes[given]
        kept = {"forward", "config", "pooler", "__class__", "loss_function", *module._modules} - replaced
        fields["_seal"] = _Seal(path, watch, frozenset({"training", *(kept if is_entry else ())}))
