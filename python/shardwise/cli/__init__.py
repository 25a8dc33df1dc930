"""The `shardwise` command. Results go to stdout, and everything else to stderr."""

import io
import os
import sys
import warnings

import typer

from shardwise.cli.bench import bench
from shardwise.cli.generate import generate
from shardwise.errors import Error

app = typer.Typer(
    help="Run Hugging Face transformers split across GPUs or CPU sockets.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(bench)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would advise installing PyTorch.
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that lack a character.
    try:
        app(prog_name="shardwise")
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
