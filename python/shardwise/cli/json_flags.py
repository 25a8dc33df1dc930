"""Flags whose value is a JSON object."""

import json
from typing import Annotated, Any

import typer

from shardwise.generation.options import require_known

GenerationConfig = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="""Overrides the model's generation settings, as in '{"num_beams": 1}'."""),
]
ChatTemplateKwargs = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="""Arguments for the chat template, as in '{"enable_thinking": false}'."""),
]


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = {} if text is None else json.loads(text)
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} is not JSON ({error}); give a JSON object", param_hint=flag) from None
    if not isinstance(value, dict):
        raise typer.BadParameter(f'{text!r} has no names; give a JSON object, as in {{"name": 1}}', param_hint=flag)
    return value


def generation_options(text: str | None) -> dict[str, Any]:
    options = json_object("--generation-config", text)
    for name in options:
        require_known(name)
    return options
