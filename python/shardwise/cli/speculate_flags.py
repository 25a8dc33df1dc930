"""The flags for speculative decoding, of the commands that use it unless told not to."""

from typing import Annotated

import typer

from shardwise.errors import ConfigError

Speculate = Annotated[
    str | None,
    typer.Option(
        metavar="DRAFTER",
        help="lookup, mtp, or a drafter's hub name or folder. Default: mtp if the model has it, else lookup.",
        rich_help_panel="Loading",
    ),
]
NoSpeculate = Annotated[
    bool, typer.Option("--no-speculate", help="Decode one token a step, with no drafts.", rich_help_panel="Loading")
]


def choice(speculate: str | None, no_speculate: bool) -> str | bool:
    """The two flags as `load`'s option."""
    if speculate is not None and no_speculate:
        raise ConfigError("--speculate contradicts --no-speculate; leave one of them out")
    return not no_speculate if speculate is None else speculate
