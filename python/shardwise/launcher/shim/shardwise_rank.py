"""Runs a script, or a module after -m, as Python itself would, with this folder on its path.

PYTHONPATH would do too, but would reach every program that the script starts.
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    home = str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent)
    shim = str(Path(__file__).resolve().parent)
    sys.path[:] = [home, shim, *(entry for entry in sys.path if entry != shim)]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
