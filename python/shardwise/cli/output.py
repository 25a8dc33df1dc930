"""How commands print their results."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def new_table(left: list[str], right: list[str]) -> Table:
    """With columns of words, then columns of figures."""
    table = Table(*left, box=box.SIMPLE_HEAD, pad_edge=False)
    for header in right:
        table.add_column(header, justify="right")
    return table


def show(*parts: Any) -> None:
    console = Console(markup=False, emoji=False, highlight=False, width=1000)  # Never wraps or cuts a figure.
    for part in parts:
        console.print(part)


def show_json(content: Any) -> None:
    print(json.dumps(content, indent=2))
