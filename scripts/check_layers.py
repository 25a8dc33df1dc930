"""Fails if a folder of src/ includes one that it may not know."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each folder may include itself and those that it lists, which all come before it. So there is no cycle.
_BELOW_MODEL = ["core", "quant", "backend", "dist"]
_ENGINE = [*_BELOW_MODEL, "model", "load", "cache", "cpu", "cuda"]
MAY_INCLUDE = {
    "core": [],
    "quant": ["core"],
    "backend": ["core", "quant"],
    "dist": ["core"],
    "model": _BELOW_MODEL,
    "load": [*_BELOW_MODEL, "model"],
    "cache": [*_BELOW_MODEL, "model"],
    "cpu": _BELOW_MODEL,
    "cuda": _BELOW_MODEL,
    "runtime": _ENGINE,
    "api": [*_ENGINE, "runtime"],
    "bindings": [*_ENGINE, "runtime"],
}


def violations(source: Path) -> Iterator[str]:
    folders = {path.name for path in source.iterdir() if path.is_dir()}
    for folder in sorted(folders - MAY_INCLUDE.keys()):
        yield f"{source / folder} has no layer; list it in {Path(__file__).name}"
    for folder in sorted(folders & MAY_INCLUDE.keys()):
        for file in sorted((source / folder).rglob("*.*")):
            for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE):
                if name.split("/")[0] in {*folders, ".."} - {folder, *MAY_INCLUDE[folder]}:
                    yield f"{file} includes {name}, but {folder}/ may include only {MAY_INCLUDE[folder]}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]))) or None)
