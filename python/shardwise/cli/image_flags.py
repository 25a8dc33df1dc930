"""The flags for images."""

import re
from typing import Annotated

import typer

from shardwise.errors import ConfigError

Images = Annotated[
    bool | None,
    typer.Option(
        "--images/--no-images",
        help="Load the vision tower at the start, or refuse images. Default: the first image loads it.",
        show_default=False,
    ),
]
Hosts = Annotated[
    list[str] | None,
    typer.Option(metavar="HOST[:PORT]", help="A host from which images may be fetched. Repeat it for several."),
]


def hosts(flags: list[str] | None) -> tuple[str, ...]:
    for host in flags or []:
        if not re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[1-9][0-9]{0,4})?", host.lower()):
            raise ConfigError(f"--allowed-image-host {host!r} is no host; give one such as example.com or files:8080")
    return tuple(host.lower() for host in flags or [])
