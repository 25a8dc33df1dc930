"""The environment variables that go to every host of a job."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from shardwise.errors import ConfigError, NotFoundError
from shardwise.launcher.settings_files import read_lines

_FORWARDED = ("NCCL", "PYTHON", "MV2", "UCX", "MLFLOW", "GLOO_", "SHARDWISE_", "DS_ACCELERATOR")


def _without_comment(line: str) -> str:
    """As in a shell, a # starts a comment only after a blank and outside quotes. An apostrophe is no quote."""
    for found in re.finditer(r""""(?:[^"\\]|\\.)*"|(?<!\w)'[^']*'|(\s#)""", line):
        if found[1]:
            return line[: found.start()].rstrip()
    return line


def _read_file(path: Path, warn: list[str]) -> dict[str, str]:
    variables = {}
    for number, line in read_lines(path):
        found = re.fullmatch(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*([^\0]*)", _without_comment(line))
        if not found:  # The line may hold a secret, so it is not shown.
            raise ConfigError(f"line {number} of {path} sets no variable; write NAME=VALUE, or start it with #")
        name, value = found.groups()
        if re.search(rf"\$\{{?{name}\b", value):
            warn.append(f"line {number} of {path} holds ${name}, which is not expanded; use --venv_script to add to it")
        quoted = re.fullmatch(r"""(["'])((?:(?!\1).)*)\1""", value)
        variables[name] = quoted[2] if quoted else value
    return variables


def forwarded_variables(own: Mapping[str, str], warn: list[str]) -> dict[str, str]:
    """Some of the launcher's `own`, then the home folder's .deepspeed_env, then the working folder's."""
    variables = {name: value for name, value in own.items() if name.startswith(_FORWARDED)}
    name = own.get("DS_ENV_FILE") or ".deepspeed_env"
    folders = (Path(os.path.expanduser("~")), Path.cwd())  # noqa: PTH111 - Path.home() raises where there is none
    places = list(dict.fromkeys(folder / name for folder in folders))
    found = [path for path in places if os.path.exists(path)]  # noqa: PTH110 - the home may be out of bounds
    if own.get("DS_ENV_FILE") and not found:
        raise NotFoundError(f"DS_ENV_FILE={name}, and there is no {' or '.join(map(str, places))}; correct or unset it")
    for path in found:
        variables.update(_read_file(path, warn))
    return variables


def with_absolute_path(variables: Mapping[str, str]) -> dict[str, str]:
    """PYTHONPATH alone, if it is set, as it must be for a Python that starts in another folder."""
    entries = variables["PYTHONPATH"].split(os.pathsep) if variables.get("PYTHONPATH") else []
    return {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in entries)} if entries else {}
