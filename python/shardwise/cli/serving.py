"""What the commands that answer requests share: rank 0 takes the requests, and the other ranks follow it."""

import signal
from typing import Annotated

import typer

from shardwise import devices
from shardwise._util import extras
from shardwise.checkpoints.unmerged import Lora
from shardwise.cli.load_flags import LoadFlags
from shardwise.distributed.job import current_job
from shardwise.distributed.rendezvous import reporting_failures
from shardwise.errors import ConfigError
from shardwise.loading import load_folder
from shardwise.model import Model
from shardwise.vision.opening import may_take_images

_PACKAGES = {"fastapi": "FastAPI", "uvicorn": "uvicorn", "prometheus_client": "prometheus-client"}

MaxModelLen = Annotated[
    int | None,
    typer.Option(min=1, help="The most tokens of a prompt and its reply. Default: all that model and KV cache hold."),
]


def require_packages(command: str) -> None:
    for module, package in _PACKAGES.items():
        extras.require(module, package, "serve", command)


def loaded_model(
    model: str, flags: LoadFlags, drafter: str | bool, lora: Lora, *, images: bool | None, prefix_cache: bool = True
) -> Model:
    job = current_job()
    if job and job.size > 1 and flags.tp is not None and flags.tp * flags.pp != job.size:
        split = f"--tp {flags.tp}" + f" times --pp {flags.pp}" * (flags.pp != 1)
        raise ConfigError(f"{split} differs from the {job.size} ranks that the launcher started; leave --tp out")
    options = devices.engine_options(**flags.for_engine(), prefix_cache=prefix_cache, job=job)
    options.led = True
    with reporting_failures(options.devices):
        folder = flags.folder(model)
        if images is not False and may_take_images(folder) and not (job and job.rank > 0):
            extras.reveal("torch")  # Before transformers is imported, which looks for it only once.
        return load_folder(
            folder,
            options,
            flags.dtype,
            flags.quantize,
            flags.devices,
            speculate=drafter,
            lora=lora,
            images=images,
            token=flags.token,
        )


def follow(model: Model) -> None:
    """A signal is rank 0's to obey, which needs the others to finish its requests."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    model._engine.follow()
