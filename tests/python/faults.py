"""Ranks, one of which stops itself at a chosen moment. They are forks of one process, which saves their imports."""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import signal
import time
from pathlib import Path

import shardwise
from processes import failure_of
from shardwise import loading

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["transformers.models.bloom.modeling_bloom", "shardwise.loading", "shardwise.distributed.relay"]
)
PHASES = ["load", "prefill", "decode", "save"]


def _stop():
    os.kill(os.getpid(), signal.SIGSTOP)


@contextlib.contextmanager
def _stopping_half_way(*_, **__):
    stops = [_stop]
    yield lambda _, done, total: stops.pop()() if stops and done > total // 2 else None


def _work(phase, is_victim, folder, saved, **options):
    if is_victim and phase == "load":
        loading.progress_bar = _stopping_half_way
    with shardwise.load(folder, **options) as model:
        if phase == "save":
            if is_victim:  # The kernel stops it as soon as anything appears in the folder.
                watched = os.open(saved, os.O_RDONLY)
                fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGSTOP)
                fcntl.fcntl(watched, fcntl.F_NOTIFY, fcntl.DN_CREATE)
            model.save(saved)
        stream = model.stream([5] * (100_000 if phase == "prefill" else 1), max_new_tokens=10**6)
        while model._engine.stats().steps < 2:
            time.sleep(0.001)
        if is_victim:
            _stop()
        list(stream)


def _run_rank(variables, namespace, answer, *arguments, **options):
    if namespace:
        with Path("/run/netns", namespace).open() as host:
            assert ctypes.CDLL(None).setns(host.fileno(), 0) == 0
    os.environ.update({name: str(value) for name, value in variables.items()})
    shardwise.load(arguments[2], device=options["device"], threads=1).close()  # So that little is left to be slow.
    answer.send(failure_of(lambda: _work(*arguments, threads=1, **options)))


@contextlib.contextmanager
def stopped_at(phase, victim, variables, namespaces, folder, saved, **options):
    """Yields each rank's process and a pipe with its error, once the victim has stopped."""
    ranks = []
    try:
        for rank, (own, namespace) in enumerate(zip(variables, namespaces, strict=True)):
            pipe, answer = FORKS.Pipe(duplex=False)
            arguments = (own, namespace, answer, phase, rank == victim, folder, saved)
            ranks.append((FORKS.Process(target=_run_rank, args=arguments, kwargs=options), pipe))
            ranks[-1][0].start()
            answer.close()
        process, pipe = ranks[victim]
        while "(stopped)" not in Path(f"/proc/{process.pid}/status").read_text():
            assert not pipe.poll(0.01), pipe.recv()
        yield ranks
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
