"""The flags that mirror `load`'s options, declared once for every command that reads a model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from shardwise.checkpoints.folder import ModelFolder

_Command = Callable[..., None]
_option = functools.partial(typer.Option, rich_help_panel="Loading")
_CHECKPOINT_OPTIONS = ("dtype", "quantize", "revision", "subfolder", "token")


@dataclasses.dataclass(frozen=True)
class LoadFlags:
    """A field is a flag, and has the name of the `load` option that it sets."""

    tp: Annotated[
        int | None, _option(help="Ranks that split each layer. Default: 1, or a launcher's processes divided by --pp.")
    ] = None
    pp: Annotated[int, _option(help="Pipeline stages. Each holds a run of the layers on --tp ranks.")] = 1
    device: Annotated[
        str | None,
        _option(help="cpu, cuda, cuda:N, or one a rank with commas between. Default: cuda if there is a GPU."),
    ] = None
    dtype: Annotated[str | None, _option(help="float32, float16 or bfloat16. Default: auto, the checkpoint's.")] = None
    quantize: Annotated[str | None, _option(help="Store the weights as int8, int4 or fp8.")] = None
    offload: Annotated[bool, _option("--offload", help="Keep weights that a GPU has no room for in host memory.")] = (
        False
    )
    memory: Annotated[
        str | None, _option(metavar="SIZE", help="Cap on what each rank takes of its device, such as 8GB.")
    ] = None
    reproducible: Annotated[bool, _option("--reproducible", help="The same bits for any ranks and batch.")] = False
    threads: Annotated[int | None, _option(help="CPU threads for all ranks. Default: one a core.")] = None
    kv_cache_bytes: Annotated[
        str | None,
        _option(metavar="SIZE", help="Cap on each rank's KV cache, such as 4GB. Default: 90% of free memory."),
    ] = None
    kv_cache_dtype: Annotated[
        str | None, _option(help="fp8 keeps keys and values in 8 bits. Default: auto, the model's type.")
    ] = None
    timeout: Annotated[float, _option(help="Seconds that a rank waits for another.")] = 600
    revision: Annotated[str | None, _option(help="Branch, tag or commit of a hub model.")] = None
    subfolder: Annotated[str | None, _option(help="Where in the folder or repository the model lies.")] = None
    token: Annotated[
        str | None, _option(help="For a private hub model. Default: HF_TOKEN, which ps does not show.")
    ] = None

    @property
    def devices(self) -> str | list[str] | None:
        """--device as `load` takes it."""
        return [name.strip() for name in self.device.split(",")] if self.device and "," in self.device else self.device

    def for_load(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"device": self.devices}

    def for_engine(self) -> dict[str, Any]:
        """The options that `devices.engine_options` takes."""
        return {name: value for name, value in self.for_load().items() if name not in _CHECKPOINT_OPTIONS}

    def for_checkpoint(self) -> dict[str, Any]:
        """The other options: where the weights are, and how to store them."""
        return {name: getattr(self, name) for name in _CHECKPOINT_OPTIONS}

    def folder(self, model: str, *, config_only: bool = False) -> ModelFolder:
        return ModelFolder(model, self.revision, subfolder=self.subfolder, token=self.token, config_only=config_only)


def with_load_flags(*names: str) -> Callable[[_Command], _Command]:
    """Shows typer the fields of `LoadFlags` in place of a command's `flags` parameter.

    A command that honours only some of the flags gives their `names`. The other fields keep their defaults.
    """
    fields = inspect.signature(LoadFlags).parameters
    offered = [fields[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in names or fields]

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            flags = LoadFlags(**{field.name: values.pop(field.name) for field in offered})
            command(**values, flags=flags)

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "flags"]
        vars(run)["__signature__"] = inspect.Signature([*own, *offered])
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *offered)}
        return run

    return decorate
