"""`shardwise generate`."""

import sys
import time
from typing import Annotated, Any

import typer

from shardwise._util import text_files
from shardwise.cli import json_flags, speculate_flags
from shardwise.cli.load_flags import LoadFlags, with_load_flags
from shardwise.errors import InputError
from shardwise.loading import load


def _read_stdin() -> str:
    return text_files.decode(sys.stdin.buffer.read(), "stdin", InputError) if sys.stdin else ""


@with_load_flags()
def generate(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read it from stdin.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="Default: up to an end token or the context.")] = None,
    min_new_tokens: Annotated[int | None, typer.Option(help="Allow no end token before this many.")] = None,
    do_sample: Annotated[
        bool | None, typer.Option("--do-sample/--greedy", help="Default: sample if a sampling flag is given.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="Divides the logits.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep the likeliest tokens that add up to P.")] = None,
    min_p: Annotated[float | None, typer.Option(help="Drop tokens below P times the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1 discourages repeats.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Stop after this text. May be repeated.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    generation_config: json_flags.GenerationConfig = None,
    chat_template_kwargs: json_flags.ChatTemplateKwargs = None,
    speculate: speculate_flags.Speculate = None,
    no_speculate: speculate_flags.NoSpeculate = False,
    *,
    flags: LoadFlags,
) -> None:
    """Stream a completion. Flags that are not given come from the model's generation_config.json."""
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    if do_sample is None and temperature == 0:
        do_sample, sampling["temperature"] = False, None
    elif do_sample is None and any(value is not None for value in sampling.values()):
        do_sample = True
    given = sampling | {
        "do_sample": do_sample,
        "max_new_tokens": max_new_tokens,
        "min_new_tokens": min_new_tokens,
        "repetition_penalty": repetition_penalty,
        "stop_strings": stop or None,
        "seed": seed,
    }
    options: Any = json_flags.generation_options(generation_config)
    options |= {name: value for name, value in given.items() if value is not None}
    if chat_template_kwargs is not None:
        if not chat:
            raise typer.BadParameter("only a chat has a template; add --chat", param_hint="--chat-template-kwargs")
        options["chat_template_kwargs"] = json_flags.json_object("--chat-template-kwargs", chat_template_kwargs)
    text = _read_stdin() if prompt == "-" else prompt
    options |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}

    with load(model, speculate=speculate_flags.choice(speculate, no_speculate), **flags.for_load()) as loaded:
        print(f"{model}: {loaded._summary}", file=sys.stderr)
        start, tokens, drafts = time.perf_counter(), 0, ""
        for chunk in loaded.stream(**options):
            print(chunk.text, end="", flush=True)
            tokens += len(chunk.token_ids)
            if chunk.drafted_tokens:
                drafts = f"; {chunk.accepted_tokens} of {chunk.drafted_tokens} drafts accepted"
        seconds = time.perf_counter() - start
    print(flush=True)
    print(f"{tokens} tokens in {seconds:.2f} s ({tokens / seconds:.1f} a second){drafts}", file=sys.stderr)
