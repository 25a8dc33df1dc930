"""The engines that the benchmark can run."""

import contextlib
import dataclasses
import importlib
from dataclasses import dataclass, field
from typing import Any

from shardwise import _core
from shardwise._util import extras
from shardwise.bench.engines.engine import Engine, Task
from shardwise.bench.formats import FORMATS, PUBLISHED, set_format
from shardwise.errors import ConfigError
from shardwise.families import family_of

# Each engine's module, and the packages that it needs.
_ENGINES = {
    "shardwise": ("own", []),
    "transformers": ("pytorch", ["torch"]),
    "cublas": ("cublas", ["torch"]),
    "llama.cpp": ("llama_cpp", ["llama_cpp", "gguf"]),
    "ctranslate2": ("ctranslate2", ["torch", "ctranslate2"]),
}
NAMES = list(_ENGINES)
_FORMATS = {"shardwise": FORMATS, "llama.cpp": ("int8", "int4")}
_SWITCHES = {("shardwise", "reproducible"), ("transformers", "compiled")}
CHANGES = (
    "a dtype, int8 or int4 (shardwise, llama.cpp), compiled (transformers), or tp=N, pp=N, reproducible, "
    f"no-speculate, kv=fp8, kv=auto, {', '.join(FORMATS[2:])} (shardwise)"
)


@dataclass(frozen=True)
class Contestant:
    label: str
    name: str = "shardwise"
    dtype: _core.DType | None = None
    options: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = None
    speculates: bool = True  # If the task does.

    @classmethod
    def read(cls, label: str) -> "Contestant":
        """From a name and its changes, as in "transformers:float32" or "shardwise:tp=2:reproducible"."""
        name, *changes = label.split(":")
        if name not in _ENGINES:
            raise ConfigError(f"--peer {label} is unknown; use {', '.join(_ENGINES)}")
        dtype, options, quantization = None, dict[str, Any](), None
        for change in changes:
            if change in _core.DType.__members__:
                dtype = _core.DType[change]
            elif change in _FORMATS.get(name, ()):
                quantization = change
            elif (name, change) in _SWITCHES:
                options[change] = True
            elif name == "shardwise" and change.startswith(("tp=", "pp=")) and change[3:].isdecimal():
                options = {"tp": 1, "pp": 1} | options | {change[:2]: int(change[3:])}  # It states its whole split.
            elif name == "shardwise" and change in ("kv=fp8", "kv=auto"):
                options["kv_cache_dtype"] = change.removeprefix("kv=")
            elif (name, change) != ("shardwise", "no-speculate"):
                raise ConfigError(f"--peer {label} has {change!r}; give {CHANGES}")
        for package in _ENGINES[name][1]:
            extras.require(package, package, "torch" if package == "torch" else "peers", f"--peer {name}")
        return cls(label, name, dtype, options, quantization, speculates="no-speculate" not in changes)

    def start(self, task: Task, stack: contextlib.ExitStack) -> Engine:
        """`stack` frees it."""
        spec, dtype = task.spec.copy(), task.dtype if self.dtype is None else self.dtype
        if self.quantization is not None or self.dtype is not None:
            set_format(family_of(task.config.model_type), spec, self.quantization)
            task = dataclasses.replace(task, has_random_codes=self.quantization in PUBLISHED)
        if not self.speculates:
            task = dataclasses.replace(task, drafting=None)
        own_types = {} if self.dtype is None else {"kv_cache_dtype": None}  # A dtype is that of the cache too.
        changed = dataclasses.replace(task, spec=spec, dtype=dtype, options=task.options | own_types | self.options)
        engine: Engine = importlib.import_module(f"{__name__}.{_ENGINES[self.name][0]}").start(changed, stack)
        return engine
