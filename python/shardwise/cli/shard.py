"""`shardwise shard`."""

import sys
from typing import Annotated

import typer

from shardwise import loading
from shardwise._util import arguments
from shardwise.cli.load_flags import LoadFlags, with_load_flags


@with_load_flags("tp", "pp", "dtype", "quantize", "revision", "subfolder", "token")
def shard(
    model: Annotated[str, typer.Argument(help="A hub name or a folder, which may be pre-sharded.")],
    out: Annotated[str, typer.Argument(help="The folder to write.")],
    *,
    flags: LoadFlags,
) -> None:
    """Write a pre-sharded folder, or re-shard one. The model is never held in memory."""
    tp = 1 if flags.tp is None else flags.tp
    saved = loading.shard(flags.folder(model), arguments.folder("out", out), tp, flags.dtype, flags.quantize, flags.pp)
    ranks = tp * flags.pp
    print(f"{out}: {ranks} rank{'s' * (ranks > 1)} in {saved}", file=sys.stderr)
