"""`shardwise serve`."""

import functools
import logging
import os
import re
import sys
import warnings
from typing import Annotated

import typer

from shardwise.cli import image_flags, json_flags, lora_flags, serving, speculate_flags
from shardwise.cli.load_flags import LoadFlags, with_load_flags
from shardwise.distributed.job import current_job
from shardwise.errors import ConfigError
from shardwise.server.limits import IMAGE_BODY_BYTES, Limits

_KEY_VARIABLE = "SHARDWISE_API_KEY"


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


def _origins(flags: list[str] | None) -> list[str]:
    """A browser's `Origin` is compared as text, so another spelling would never match."""
    origins = [origin.lower().removesuffix("/") for origin in flags or []]
    for origin in origins:
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
            raise ConfigError(f"--allowed-origin {origin!r} is no origin; give one such as http://localhost:3000, or *")
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for name, level in {"shardwise.server": logging.INFO, "uvicorn": logging.WARNING}.items():
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(handler)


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
    allowed_origin: Annotated[
        list[str] | None,
        typer.Option(help="A web page's origin that browsers may let call the server. Repeat it for several."),
    ] = None,
    max_model_len: serving.MaxModelLen = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Choices that may run or wait at once.")] = Limits.queue,
    max_body_bytes: Annotated[
        int | None, typer.Option(min=1, help="The largest request. Default: 4 MiB, or 32 if the model takes images.")
    ] = None,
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
    lora: lora_flags.Lora = None,
    images: image_flags.Images = None,
    allowed_image_host: image_flags.Hosts = None,
    *,
    flags: LoadFlags,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP interfaces."""
    if share_prefix_cache and no_prefix_cache:
        raise ConfigError("--share-prefix-cache contradicts --no-prefix-cache; leave one of them out")
    changes = json_flags.generation_options(generation_config)
    drafter = speculate_flags.choice(speculate, no_speculate)
    adapters = lora_flags.adapters(lora, name or model)

    load = functools.partial(
        serving.loaded_model, model, flags, drafter, adapters, images=images, prefix_cache=not no_prefix_cache
    )
    if (job := current_job()) and job.rank > 0:
        with load() as loaded:
            serving.follow(loaded)
        return
    keys, origins, image_hosts = _api_keys(api_key), _origins(allowed_origin), image_flags.hosts(allowed_image_host)
    serving.require_packages("shardwise serve")
    from shardwise.server import running
    from shardwise.server.access import Access
    from shardwise.server.served import ServedModel

    with running.bind(host, port) as listener:
        if not keys and not running.is_loopback(listener):
            warnings.warn(f"anyone who can reach {host} can use the model; set {_KEY_VARIABLE}", stacklevel=1)
        with load() as loaded:
            print(f"{model}: {loaded._summary}", file=sys.stderr)
            served = ServedModel(loaded, name or model, changes, max_context=max_model_len)
            body_bytes = max_body_bytes or (Limits.body_bytes if served.vision.refusal else IMAGE_BODY_BYTES)
            limits = Limits(
                body_bytes=body_bytes, queue=max_queue, reply_bytes=max_reply_bytes, image_hosts=image_hosts
            )
            access = Access(keys, share_prefixes=share_prefix_cache, origins=origins)
            server = running.Server(served, listener, limits, access)
            _log_to_stderr()
            running.tune_process()
            server.serve_until_stopped()
            served.engine.stats()  # If the engine has failed, so does the command.
