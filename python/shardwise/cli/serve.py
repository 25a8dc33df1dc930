"""`shardwise serve`."""

import logging
import os
import re
import signal
import sys
import warnings
from typing import Annotated

import typer

from shardwise import devices
from shardwise._util import extras
from shardwise.cli import json_flags, speculate_flags
from shardwise.cli.load_flags import LoadFlags, with_load_flags
from shardwise.distributed.job import current_job
from shardwise.distributed.rendezvous import reporting_failures
from shardwise.errors import ConfigError
from shardwise.loading import load_folder
from shardwise.model import Model
from shardwise.server.limits import Limits

_KEY_VARIABLE = "SHARDWISE_API_KEY"
_PACKAGES = {"fastapi": "FastAPI", "uvicorn": "uvicorn", "prometheus_client": "prometheus-client"}


def _api_keys(flags: list[str] | None) -> list[str]:
    """An empty key is usually an unset shell variable, which must not leave the server open."""
    source, keys = "--api-key", flags or []
    if not keys and _KEY_VARIABLE in os.environ:
        source, keys = _KEY_VARIABLE, os.environ[_KEY_VARIABLE].split() or [""]
    for key in keys:
        if not re.fullmatch("[!-~]+", key):
            problem = "holds a space or a character outside ASCII" if key else "is empty"
            raise ConfigError(f"{source} {problem}; give a key of letters, digits and punctuation, or leave it out")
    return keys


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for name, level in {"shardwise.server": logging.INFO, "uvicorn": logging.WARNING}.items():
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(handler)


def _follow(model: Model) -> None:
    """A signal is rank 0's to obey, which needs the others to finish its requests."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    model._engine.follow()


@with_load_flags()
def serve(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 admits other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help=f"What clients must send. Repeat it for several keys. Default: the words of ${_KEY_VARIABLE}."
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model. Default: MODEL.")] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Choices that may run or wait at once.")] = Limits.queue,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = Limits.body_bytes,
    max_reply_bytes: Annotated[int, typer.Option(min=1, help="The largest reply.")] = Limits.reply_bytes,
    generation_config: json_flags.GenerationConfig = None,
    share_prefix_cache: Annotated[
        bool, typer.Option("--share-prefix-cache", help="Let clients reuse, and so detect, each other's prompts.")
    ] = False,
    no_prefix_cache: Annotated[
        bool, typer.Option("--no-prefix-cache", help="Do not reuse the KV cache of earlier prompts.")
    ] = False,
    speculate: speculate_flags.Speculate = None,
    no_speculate: speculate_flags.NoSpeculate = False,
    *,
    flags: LoadFlags,
) -> None:
    """Serve a model over OpenAI's HTTP interface."""
    job = current_job()
    if job and job.size > 1 and flags.tp is not None and flags.tp * flags.pp != job.size:
        split = f"--tp {flags.tp}" + f" times --pp {flags.pp}" * (flags.pp != 1)
        raise ConfigError(f"{split} differs from the {job.size} ranks that the launcher started; leave --tp out")

    if share_prefix_cache and no_prefix_cache:
        raise ConfigError("--share-prefix-cache contradicts --no-prefix-cache; leave one of them out")
    changes = json_flags.generation_options(generation_config)
    drafter = speculate_flags.choice(speculate, no_speculate)

    def load() -> Model:
        options = devices.engine_options(**flags.for_engine(), prefix_cache=not no_prefix_cache, job=job)
        options.led = True
        with reporting_failures(options.devices):
            folder = flags.folder(model)
            return load_folder(
                folder, options, flags.dtype, flags.quantize, flags.devices, speculate=drafter, token=flags.token
            )

    if job and job.rank > 0:
        with load() as loaded:
            _follow(loaded)
        return
    keys = _api_keys(api_key)
    for module, package in _PACKAGES.items():
        extras.require(module, package, "serve", "shardwise serve")
    from shardwise.server import running
    from shardwise.server.access import Access
    from shardwise.server.served import ServedModel

    with running.bind(host, port) as listener:
        if not keys and not running.is_loopback(listener):
            warnings.warn(f"anyone who can reach {host} can use the model; set {_KEY_VARIABLE}", stacklevel=1)
        with load() as loaded:
            print(f"{model}: {loaded._summary}", file=sys.stderr)
            served = ServedModel(loaded, name or model, changes)
            limits = Limits(body_bytes=max_body_bytes, queue=max_queue, reply_bytes=max_reply_bytes)
            server = running.Server(served, listener, limits, Access(keys, share_prefixes=share_prefix_cache))
            _log_to_stderr()
            running.tune_process()
            server.serve_until_stopped()
            served.engine.stats()  # If the engine has failed, so does the command.
