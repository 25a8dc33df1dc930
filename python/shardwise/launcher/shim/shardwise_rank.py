"""Runs a script, or a module after -m, as Python itself would, with this folder on its path.

PYTHONPATH would do too, but would reach every program that the script starts.
"""

import builtins
import runpy
import sys
import types
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path

SHIM = str(Path(__file__).resolve().parent)


class ShimFinder:
    """Wins even over a `deepspeed` beside the script, whose folder must stay first on the path."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "transformers.deepspeed":
            return spec_from_file_location(name, Path(SHIM, "transformers_deepspeed.py"))
        return PathFinder.find_spec(name, [SHIM]) if name == "deepspeed" else None


def run(name: str, *, is_module: bool) -> None:
    """runpy's public functions take `__main__` away again, though threads and exit handlers may still need it."""
    sys.modules["shardwise_rank"], main = sys.modules["__main__"], types.ModuleType("__main__")
    sys.modules["__main__"] = main
    vars(main)["__builtins__"] = builtins
    path = Path(name).absolute()
    if is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    elif path.is_dir() or path.suffix in (".pyc", ".pyz", ".zip"):
        runpy.run_path(name, run_name="__main__")
    else:
        vars(main).update(__file__=str(path), __cached__=None, __loader__=SourceFileLoader("__main__", str(path)))
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    home = str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent)
    sys.path[:] = [home, SHIM, *(entry for entry in sys.path if entry != SHIM)]
    sys.meta_path.insert(0, ShimFinder())
    run(sys.argv[0], is_module=is_module)
