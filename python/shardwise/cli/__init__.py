"""The `shardwise` command. Results go to stdout, and everything else to stderr."""

import io
import os
import sys
import warnings

import typer

from shardwise._util.extras import hide_torch
from shardwise.cli.batch import batch
from shardwise.cli.bench import bench
from shardwise.cli.chat import chat
from shardwise.cli.generate import generate
from shardwise.cli.plan import plan
from shardwise.cli.report import report
from shardwise.cli.serve import serve
from shardwise.cli.shard import shard
from shardwise.cli.verify import verify
from shardwise.errors import Error
from shardwise.launcher.launch import launch

app = typer.Typer(
    help="Run Hugging Face transformers split across GPUs or CPU sockets.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(chat)
app.command()(serve)
app.command()(batch)
app.command()(plan)
app.command()(shard)
app.command()(verify)
app.command()(bench)
app.command()(report)


@app.command(
    "launch", add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
def _launch() -> None:
    """Start a script once for each rank, with the flags of DeepSpeed's launcher."""
    raise typer.Exit(launch(sys.argv[sys.argv.index("launch") + 1 :]))  # Typer would drop a "--".


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    if sys.argv[1:2] != ["launch"]:  # A launched script keeps its own environment.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would advise installing PyTorch.
    if {"batch", "chat", "generate", "plan", "serve", "shard"}.intersection(sys.argv[1:2]):
        hide_torch()
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that lack a character.
    try:
        app(prog_name="shardwise")
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
