"""`shardwise batch`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from shardwise._util.progress import counting_bar
from shardwise.batch.input_file import open_input
from shardwise.batch.output_file import OutputFile, open_output
from shardwise.cli import image_flags, json_flags, lora_flags, speculate_flags
from shardwise.cli.load_flags import LoadFlags, with_load_flags
from shardwise.cli.serving import MaxModelLen, follow, loaded_model, require_packages
from shardwise.distributed.job import current_job
from shardwise.server.limits import Limits

_HAS_ERRORS = 3  # The exit status of a whole output that holds errors. 1 is an unfinished one, and 2 a wrong flag.


def _say(text: str) -> None:
    """A message can quote a line, whose control characters are not for the terminal."""
    print("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), file=sys.stderr)


def _summarize(output: OutputFile, total: int, earlier: int, seconds: float) -> None:
    resumed = f" after {earlier} of earlier runs" * (earlier > 0)
    _say(
        f"{output.path}: {output.answered} of {total} lines answered, {output.errors} of them with an error; "
        f"{output.answered - earlier} in {seconds:.1f} s{resumed}"
    )
    if output.first_error:
        _say(f"the first error: {output.first_error}")
    if output.answered < total:
        _say(f"run the same command to answer the other {total - output.answered}")


@with_load_flags()
def batch(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    requests: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    answers: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Their answers. If it exists, the job resumes.")],
    name: Annotated[str | None, typer.Option(help="What the requests call the model. Default: MODEL.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Lines that may run or wait at once.")] = Limits.queue,
    max_line_bytes: Annotated[int, typer.Option(min=1, max=2**31, help="The longest request.")] = Limits.body_bytes,
    max_reply_bytes: Annotated[int, typer.Option(min=1, help="The largest reply.")] = Limits.reply_bytes,
    max_model_len: MaxModelLen = None,
    generation_config: json_flags.GenerationConfig = None,
    no_progress: Annotated[bool, typer.Option("--no-progress", help="Show no bar on a terminal.")] = False,
    speculate: speculate_flags.Speculate = None,
    no_speculate: speculate_flags.NoSpeculate = False,
    lora: lora_flags.Lora = None,
    images: image_flags.Images = None,
    *,
    flags: LoadFlags,
) -> None:
    """Answer a file of requests. After an interruption, the same command resumes."""
    changes = json_flags.generation_options(generation_config)
    drafter = speculate_flags.choice(speculate, no_speculate)
    adapters = lora_flags.adapters(lora, name or model)
    job = current_job()
    if job and job.rank > 0:
        with loaded_model(model, flags, drafter, adapters, images=images) as loaded:
            return follow(loaded)
    require_packages("shardwise batch")
    from shardwise.batch import running
    from shardwise.server.running import tune_process
    from shardwise.server.served import ServedModel

    with open_input(requests, max_line_bytes) as source, open_output(answers, source, name or model) as output:
        total, earlier = len(source), output.answered
        if earlier == total and not job:  # A launcher's other ranks wait for this one to load the model.
            _summarize(output, total, earlier, 0)
        else:
            with loaded_model(model, flags, drafter, adapters, images=images) as loaded:
                _say(f"{model}: {loaded._summary}")
                served = ServedModel(loaded, name or model, changes, max_context=max_model_len)
                tune_process()
                start = time.monotonic()
                try:
                    with counting_bar("Answering", "lines", lambda: output.answered, total, shown=not no_progress):
                        running.run(served, source, output, concurrency=concurrency, reply_bytes=max_reply_bytes)
                finally:
                    _summarize(output, total, earlier, time.monotonic() - start)
    raise typer.Exit(_HAS_ERRORS if output.errors else 0)
