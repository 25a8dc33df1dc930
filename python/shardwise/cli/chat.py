"""`shardwise chat`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from shardwise._util import text_files
from shardwise.cli import json_flags, speculate_flags
from shardwise.cli.load_flags import LoadFlags, with_load_flags
from shardwise.distributed.job import current_job
from shardwise.errors import InputError, OutOfMemoryError, UnsupportedError
from shardwise.loading import load
from shardwise.model import Model
from shardwise.text import PromptTooLongError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey them.
_ROOM_FOR_REPLY = 1024  # Tokens, unless the context is small or --max-new-tokens says otherwise.


def _note(text: str) -> None:
    print(text, file=sys.stderr)


class Conversation:
    def __init__(self, name: str, model: Model, system: str | None, options: dict[str, Any]) -> None:
        if model._tokenizer is None or not model._tokenizer.has_chat_template:
            raise UnsupportedError(f"{name} has no chat template; use a model tuned for chat, or shardwise generate")
        self._model = model
        self._tokenizer = model._tokenizer
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self._options = options
        context = model._engine.stats().token_capacity
        self._longest_prompt = context - min(options.get("max_new_tokens") or _ROOM_FOR_REPLY, context // 4)

    def clear(self) -> None:
        self._turns = []

    def _fits(self, turns: list[dict[str, str]]) -> bool:
        variables, limit = self._options["chat_template_kwargs"], self._longest_prompt
        with contextlib.suppress(PromptTooLongError):
            ids = self._tokenizer.encode_chat(self._opening + turns, template_arguments=variables, limit=limit)
            return len(ids) <= limit
        return False

    def answer(self, text: str) -> None:
        """Prints the reply. Ctrl-C cuts it short; an error leaves the conversation as it was."""
        turns = [*self._turns, {"role": "user", "content": text}]
        while len(turns) > 1 and not self._fits(turns):
            del turns[:2]
        reply, reason = "", None
        with contextlib.closing(self._model.stream(messages=self._opening + turns, **self._options)) as stream:
            if dropped := (len(self._turns) + 1 - len(turns)) // 2:
                _note(f"(The context is full, so the model no longer sees the oldest {dropped} of your messages.)")
            with contextlib.suppress(KeyboardInterrupt):
                for chunk in stream:
                    part, reason = chunk.text or "", chunk.finish_reason
                    reply += part
                    print(_CONTROLS.sub("", part) if sys.stdout.isatty() else part, end="", flush=True)
        print(flush=True)
        if reason == "length":
            _note("(The reply reached its length limit.)")
        self._turns = [*turns, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        for number, line in enumerate(sys.stdin.buffer, 1):
            yield text_files.decode(line, f"line {number} of stdin", InputError).rstrip("\r\n")
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() editing and history

    _note("/clear starts again, Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            _note("")
        except EOFError:
            return _note("")


@with_load_flags()
def chat(
    model: Annotated[str, typer.Argument(help="A hub name or a folder, with a chat template.")],
    system: Annotated[str | None, typer.Option(help="A system message to open with.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: the model's.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    generation_config: json_flags.GenerationConfig = None,
    chat_template_kwargs: json_flags.ChatTemplateKwargs = None,
    speculate: speculate_flags.Speculate = None,
    no_speculate: speculate_flags.NoSpeculate = False,
    *,
    flags: LoadFlags,
) -> None:
    """Talk with a model in the terminal. Each line is a message."""
    if (job := current_job()) and job.size > 1:
        raise UnsupportedError(f"shardwise chat needs the terminal; run it without the launcher, with --tp {job.size}")
    given = {"max_new_tokens": max_new_tokens, "seed": seed}
    options = json_flags.generation_options(generation_config)
    options |= {name: value for name, value in given.items() if value is not None}
    options["chat_template_kwargs"] = json_flags.json_object("--chat-template-kwargs", chat_template_kwargs)
    if temperature is not None:
        options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}

    drafter = speculate_flags.choice(speculate, no_speculate)
    with load(model, prefix_cache=True, speculate=drafter, **flags.for_load()) as loaded:
        conversation = Conversation(model, loaded, system, options)
        _note(f"{model}: {loaded._summary}")
        for line in _lines():
            if line.strip() == "/clear":
                conversation.clear()
            elif line.strip():
                try:
                    conversation.answer(line)
                except (InputError, OutOfMemoryError) as error:
                    if not sys.stdin.isatty():  # A script must not go on as if it had its answer.
                        raise
                    _note(f"error: {error}")
