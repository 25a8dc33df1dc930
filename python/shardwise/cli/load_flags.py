"""The flags that mirror `load`'s options, shared by every command that loads a model."""

from typing import Annotated

import typer

_PANEL = "Loading"

Tp = Annotated[
    int | None,
    typer.Option(help="Number of ranks. Default: 1, or as many as a launcher started.", rich_help_panel=_PANEL),
]
Device = Annotated[
    str | None,
    typer.Option(
        help="cpu, cuda, cuda:N, or one a rank with commas between. Default: cuda if there is a GPU.",
        rich_help_panel=_PANEL,
    ),
]
Dtype = Annotated[
    str | None,
    typer.Option(help="float32, float16 or bfloat16. Default: auto, the checkpoint's.", rich_help_panel=_PANEL),
]
Quantize = Annotated[str | None, typer.Option(help="Store the weights as int8 or int4.", rich_help_panel=_PANEL)]
Reproducible = Annotated[
    bool, typer.Option("--reproducible", help="The same bits for any ranks and batch.", rich_help_panel=_PANEL)
]
Threads = Annotated[
    int | None, typer.Option(help="CPU threads for all ranks. Default: one a core.", rich_help_panel=_PANEL)
]
KvCacheBytes = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="Cap on each rank's KV cache, such as 4GB. Default: 90% of free memory.",
        rich_help_panel=_PANEL,
    ),
]
Timeout = Annotated[float, typer.Option(help="Seconds that a rank waits for another.", rich_help_panel=_PANEL)]
Revision = Annotated[str | None, typer.Option(help="Branch, tag or commit of a hub model.", rich_help_panel=_PANEL)]
Subfolder = Annotated[
    str | None, typer.Option(help="Where in the folder or repository the model lies.", rich_help_panel=_PANEL)
]
Token = Annotated[
    str | None,
    typer.Option(help="For a private hub model. Default: HF_TOKEN, which ps does not show.", rich_help_panel=_PANEL),
]


def split_devices(device: str | None) -> str | list[str] | None:
    return [name.strip() for name in device.split(",")] if device and "," in device else device
