"""`shardwise shard`."""

import sys
from typing import Annotated

import typer

from shardwise import loading
from shardwise._util import arguments
from shardwise.checkpoints.folder import ModelFolder
from shardwise.cli import load_flags


def shard(
    model: Annotated[str, typer.Argument(help="A hub name or a folder, which may be pre-sharded.")],
    out: Annotated[str, typer.Argument(help="The folder to write.")],
    tp: load_flags.Tp = None,
    dtype: load_flags.Dtype = None,
    quantize: load_flags.Quantize = None,
    revision: load_flags.Revision = None,
    subfolder: load_flags.Subfolder = None,
    token: load_flags.Token = None,
) -> None:
    """Write a pre-sharded folder, or re-shard one. The model is never held in memory."""
    ranks = 1 if tp is None else tp
    folder = ModelFolder(model, revision, subfolder=subfolder, token=token)
    saved = loading.shard(folder, arguments.folder("out", out), ranks, dtype, quantize)
    print(f"{out}: {ranks} rank{'s' * (ranks > 1)} in {saved}", file=sys.stderr)
