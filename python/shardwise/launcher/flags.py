"""The launcher's command line. Typer would read the script's arguments too, so argparse gets only ours."""

import argparse
import shlex
from collections.abc import Sequence

from shardwise.errors import ConfigError, UnsupportedError
from shardwise.launcher.console import LEVELS

_TRAINING = ("autotuning", "elastic_training", "min_elastic_nodes", "max_elastic_nodes")
_LAUNCHERS = ("ssh", "pdsh", "slurm", "openmpi", "mpich", "impi", "mvapich")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardwise launch",
        usage="%(prog)s [flags] script [arguments]",
        description="Start a script once for each rank. In it, `import deepspeed` means shardwise.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, metavar="N", help="ranks on each host (default: one a GPU)")
    add("-i", "--include", metavar="HOST[:SLOTS]", help="use only these slots, such as localhost:0,2 or a@b:1")
    add("-e", "--exclude", metavar="HOST[:SLOTS]", help="use all slots but these")
    add("-H", "--hostfile", metavar="FILE", help='lines "name slots=N" (default: /job/hostfile)')
    add("--num_nodes", type=int, metavar="N", help="use the hostfile's first N hosts")
    add("--master_port", type=int, metavar="PORT", help="for torch.distributed (default: a free one)")
    add("--master_addr", metavar="HOST", help="where other hosts reach the first (default: found by trying)")
    add("--module", action="store_true", help="run the script as python -m does")
    add("--no_python", action="store_true", help="run the script as a program")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add("--enable_each_rank_log", metavar="DIR", help="write each rank's output to a file there")
    add("--bind_cores_to_rank", action="store_true", help="give each rank cores of its own")
    add("--bind_core_list", metavar="1,3-5", help="the cores to share out")
    add("--save_pid", action="store_true", help="write PID.deepspeed to the temporary folder while running")
    add("--log_level", default="info", type=str.lower, choices=LEVELS)
    add("-q", "--quiet", action="store_true", help="print errors only")

    add = parser.add_argument_group("several hosts").add_argument
    add("--launcher", default="ssh", type=str.lower, choices=_LAUNCHERS, help="what reaches them (default: ssh)")
    add("--launcher_args", default="", metavar="TEXT", help="more arguments for that program")
    add("--ssh_port", type=int, metavar="PORT", help="for ssh and pdsh")
    add("--venv_script", metavar="FILE", help="source this on each host first")
    add("--force_multi", action="store_true", help="treat this host alone like one of several")
    add("--no_ssh", action="store_true", help="start only this host's ranks; run the command on every host")
    add("--node_rank", type=int, metavar="N", help="with --no_ssh, which host this is, from 0")
    for name in ("autotuning", "min_elastic_nodes", "max_elastic_nodes"):
        add(f"--{name}", help=argparse.SUPPRESS)
    for name in ("no_ssh_check", "elastic_training"):
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    return parser


def _check(flags: argparse.Namespace) -> None:
    for name in _TRAINING:
        if getattr(flags, name):
            raise UnsupportedError(f"--{name} is for training, which shardwise does not do; omit it")
    if flags.module and flags.no_python:
        raise ConfigError("--module needs Python and --no_python omits it; give one of them")
    for name, default in (("master_port", "a free one"), ("ssh_port", "the usual one")):
        if not 0 <= (getattr(flags, name) or 0) < 65536:
            raise ConfigError(f"--{name}={getattr(flags, name)} is no port; omit it to get {default}")
    if flags.no_ssh and (flags.node_rank is None or flags.node_rank < 0):
        raise ConfigError("--no_ssh needs to know which host this is; add --node_rank, counting from 0")
    if flags.no_ssh and flags.venv_script:
        raise ConfigError("--venv_script is for hosts that the launcher logs in to; with --no_ssh, source it yourself")
    if flags.node_rank and not flags.no_ssh:
        raise ConfigError(f"--node_rank={flags.node_rank} would start the whole job again; add --no_ssh, or omit it")


def read_flags(words: Sequence[str]) -> argparse.Namespace:
    """Everything from the script on becomes `command`, untouched."""
    parser = _parser()
    with_value = {flag for action in parser._actions if action.nargs != 0 for flag in action.option_strings}
    ours: list[str] = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        flag = rest.pop(0)
        if flag == "--launcher_args" and rest:  # argparse would take a value such as "-v" for a flag.
            ours.append(f"{flag}={rest.pop(0)}")
        else:
            ours += [flag, rest.pop(0)] if flag in with_value and rest else [flag]
    flags = parser.parse_args(ours)
    flags.command = rest[1:] if rest[:1] == ["--"] else rest
    if not flags.command:
        parser.error("name the script to run")
    for name in ("num_gpus", "num_nodes", "node_rank"):
        if getattr(flags, name) == -1:  # DeepSpeed's way to give none.
            setattr(flags, name, None)
    try:
        flags.launcher_args = shlex.split(flags.launcher_args)
    except ValueError as error:
        raise ConfigError(f"--launcher_args={flags.launcher_args!r} has an open quote or escape; close it") from error
    _check(flags)
    return flags
