"""Imports what is slow to import, and forks for each client: server.py SOCKET. It ends when its input does."""

import atexit
import ctypes
import faulthandler
import gc
import importlib.util
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from pathlib import Path

# By its path, so that each fork still imports shardwise for itself.
RANK_SHIM = str(Path(importlib.util.find_spec("shardwise").origin).parent / "launcher/shim/shardwise_rank.py")
PRELOADED = [
    "torch.distributed.run",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.pipelines",
]
SLOW_TO_END = ("sympy", "torch", "transformers", "triton")


def next_client(address):
    """Returns in a fork for each client, and never in the server."""
    listener = socket.create_server(address, family=socket.AF_UNIX)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return client
        client.close()
    os._exit(0)


def supervise(client, fork):
    """Kills the fork if its client is killed, and tells the client how the fork ended."""
    threading.Thread(target=lambda: client.recv(1) or os.kill(fork, signal.SIGKILL)).start()
    try:
        client.sendall(b"%d\n" % fork)
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    finally:
        os._exit(0)


def take_place_of(client):
    """Returns the client's arguments."""
    descriptors = socket.recv_fds(client, 1, 3)[1]
    with client.makefile() as lines:
        arguments, variables, folder, cpus = json.loads(lines.readline())
    if fork := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        supervise(client, fork)
    client.close()
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(variables, CUDA_VISIBLE_DEVICES="")
    os.chdir(folder)
    os.sched_setaffinity(0, cpus)
    sys.path[1:1] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    return arguments


def interpret(arguments):
    """Runs a script or a module as `python -u -X faulthandler` would. The process then exits in the usual way."""
    faulthandler.enable()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=True)
    while arguments[0] in ("-u", "-X", "faulthandler"):
        del arguments[0]
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path[0] = str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent)
    runpy.run_path(RANK_SHIM)["run"](sys.argv[0], is_module=is_module)


def preload():
    """No fork tears PyTorch down, which would take half a second. What it loads or makes itself ends as usual."""
    kept = {}
    atexit.register(lambda: [sys.modules.pop(name, None) for name in kept])  # The first handler runs last.
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    kept.update(item for item in sys.modules.items() if item[0].startswith(SLOW_TO_END))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # Runs after C's later exit handlers, and in place of the earlier ones.


preload()
interpret(take_place_of(next_client(sys.argv[1])))
