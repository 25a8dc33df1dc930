"""Runs a script, or a module after -m, as Python itself would, with this folder on its path.

PYTHONPATH would do too, but would reach every program that the script starts.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

SHIM = str(Path(__file__).resolve().parent)


class ShimFinder:
    """Wins even over a `deepspeed` beside the script, whose folder must stay first on the path."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [SHIM]) if name == "deepspeed" else None


if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    home = str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent)
    sys.path[:] = [home, SHIM, *(entry for entry in sys.path if entry != SHIM)]
    sys.meta_path.insert(0, ShimFinder())
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
