"""The flag for LoRA adapters that requests choose by name."""

from typing import Annotated

import typer

from shardwise.errors import ConfigError

Lora = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=PATH",
        help="A LoRA adapter's hub name or folder, which a request chooses as its model NAME. Repeat it for several.",
        rich_help_panel="Loading",
    ),
]


def adapters(flags: list[str] | None, model_name: str | None = None) -> dict[str, str]:
    """The flags as `load`'s option. `model_name` is what requests call the base model."""
    found: dict[str, str] = {}
    for flag in flags or []:
        name, _, path = flag.partition("=")
        if not name or not path:
            raise ConfigError(f"--lora {flag!r} lacks a name or a path; give NAME=PATH, such as sql=adapters/sql")
        if name in found or name == model_name:
            raise ConfigError(f"--lora {flag!r} has the name of another adapter or of the model; give it its own")
        found[name] = path
    return found
