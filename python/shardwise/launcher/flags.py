"""The launcher's command line. Typer would read the script's arguments too, so argparse gets only ours."""

import argparse
from collections.abc import Sequence

from shardwise.errors import ConfigError, UnsupportedError

_TRAINING = ("autotuning", "elastic_training", "min_elastic_nodes", "max_elastic_nodes")
_SEVERAL_HOSTS = ("force_multi", "no_ssh", "venv_script")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardwise launch",
        usage="%(prog)s [flags] script [arguments]",
        description="Start a script once for each rank on this host. In it, `import deepspeed` means shardwise.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, metavar="N", help="ranks to start (default: one a GPU)")
    add("-i", "--include", metavar="HOST[:SLOTS]", help="use only these slots, such as localhost:0,2")
    add("-e", "--exclude", metavar="HOST[:SLOTS]", help="use all slots but these")
    add("-H", "--hostfile", metavar="FILE", help='lines "name slots=N"; only this host can be used')
    add("--num_nodes", type=int, metavar="N", help="use the hostfile's first N hosts")
    add("--master_port", type=int, metavar="PORT", help="for torch.distributed (default: a free one)")
    add("--master_addr", metavar="HOST", help="accepted; on one host it is 127.0.0.1")
    add("--module", action="store_true", help="run the script as python -m does")
    add("--no_python", action="store_true", help="run the script as a program")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add("--enable_each_rank_log", metavar="DIR", help="write each rank's output to a file there")
    add("--bind_cores_to_rank", action="store_true", help="give each rank cores of its own")
    add("--bind_core_list", metavar="1,3-5", help="the cores to share out")
    add("--save_pid", action="store_true", help="write PID.deepspeed to the temporary folder while running")
    add("--log_level", default="info", type=str.lower, choices=["debug", "info", "warning", "error", "critical"])
    add("-q", "--quiet", action="store_true", help="print errors only")
    for name in ("launcher", "launcher_args", "ssh_port", "node_rank", "venv_script", "autotuning"):
        add(f"--{name}", help=argparse.SUPPRESS)
    for name in ("min_elastic_nodes", "max_elastic_nodes"):
        add(f"--{name}", help=argparse.SUPPRESS)
    for name in ("force_multi", "no_ssh", "no_ssh_check", "elastic_training"):
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    return parser


def read_flags(words: Sequence[str]) -> argparse.Namespace:
    """Everything from the script on becomes `command`, untouched."""
    parser = _parser()
    with_value = {flag for action in parser._actions if action.nargs != 0 for flag in action.option_strings}
    ours = 0
    while ours < len(words) and words[ours].startswith("-") and words[ours] != "--":
        ours += 2 if words[ours] in with_value else 1
    flags = parser.parse_args(words[:ours])
    flags.command = list(words[ours + (list(words[ours : ours + 1]) == ["--"]) :])
    if not flags.command:
        parser.error("name the script to run")

    for name in _TRAINING:
        if getattr(flags, name):
            raise UnsupportedError(f"--{name} is for training, which shardwise does not do; omit it")
    for name in _SEVERAL_HOSTS:
        if getattr(flags, name):
            raise UnsupportedError(f"--{name} is for several hosts, and shardwise launch starts one; omit it")
    if flags.module and flags.no_python:
        raise ConfigError("--module needs Python and --no_python omits it; give one of them")
    return flags
